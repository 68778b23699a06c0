"""Prints named barriers, mbarriers, fences, and the wait for an earlier launch."""

from __future__ import annotations

from tilewright.backends.cuda.codegen.base import OpPrinter
from tilewright.ir.core import Value
from tilewright.ir.ops.engines import (
    AwaitEarlierLaunch,
    ClusterArrive,
    ClusterBarrier,
    ClusterWait,
    MbarrierArrive,
    MbarrierArriveIn,
    MbarrierExpect,
    MbarrierInit,
    MbarrierWait,
    PingPongSignal,
    PingPongWait,
    PrefetchLine,
    PrefetchMaps,
    ProxyFence,
    StartNextLaunch,
)
from tilewright.ir.ops.threads import Barrier, BarrierAny
from tilewright.ir.roots import Argument
from tilewright.ir.threads import WARP, WARPGROUP

# Named barriers. `__syncthreads` has number 0.
_PARTIAL_BARRIER = 1  # of the block's first threads
_FIRST_PING_PONG_BARRIER = 2  # one for each warpgroup


class Barriers(OpPrinter):
    def on_barrier(self, op: Barrier) -> None:
        if op.threads == WARP:
            self.out.line("__syncwarp();")
        elif op.threads == self.lowered.threads:
            self.out.line("__syncthreads();")
        else:
            self.out.asm(f"bar.sync {_PARTIAL_BARRIER}, {op.threads};")

    def on_barrier_any(self, op: BarrierAny) -> list[str]:
        out = self.out
        flag = out.scalar(op.flag)
        if op.threads == WARP:
            out.line("__syncwarp();")  # a vote orders no memory
            return [out.declare("bool", f"__any_sync(~0u, {flag})")]
        count = out.declare("u32")
        text = f"{{.reg .pred p; setp.ne.b32 p, %1, 0; bar.red.popc.u32 %0, {_PARTIAL_BARRIER}, {op.threads}, p;}}"
        out.asm(text, [f'"=r"({count})'], [f'"r"((int){flag})'])
        return [out.define("bool", f"{count} != 0")]

    def on_ping_pong_wait(self, op: PingPongWait) -> None:
        # ptxas moves no arithmetic across a loop, and cannot tell that this one never repeats.
        loop = "{{.reg .pred p; .reg .u32 n; TURN: {} mov.u32 n, %%nctaid.y; setp.eq.u32 p, n, 0; @p bra.uni TURN;}}"
        self._ping_pong("bar.sync", op.warpgroup, loop if op.holds_back else "{}")

    def on_ping_pong_signal(self, op: PingPongSignal) -> None:
        self._ping_pong("bar.arrive", op.warpgroup)

    def _ping_pong(self, instruction: str, warpgroup: Value, around: str = "{}") -> None:
        barrier = f'"r"({_FIRST_PING_PONG_BARRIER} + {self.out.scalar(warpgroup)})'
        self.out.asm(around.format(f"{instruction} %0, {2 * WARPGROUP};"), inputs=[barrier])

    def on_cluster_barrier(self, op: ClusterBarrier) -> None:
        self.out.asm("barrier.cluster.arrive; barrier.cluster.wait;")

    def on_cluster_arrive(self, op: ClusterArrive) -> None:
        self.out.asm("fence.mbarrier_init.release.cluster; barrier.cluster.arrive.relaxed;")

    def on_cluster_wait(self, op: ClusterWait) -> None:
        self.out.asm("barrier.cluster.wait;")

    def on_proxy_fence(self, op: ProxyFence) -> None:
        space = "global" if op.of_global else "shared::cta"
        self.out.asm(f"fence.proxy.async.{space};")

    def on_await_earlier_launch(self, op: AwaitEarlierLaunch) -> None:
        self.out.asm("griddepcontrol.wait;")

    def on_start_next_launch(self, op: StartNextLaunch) -> None:
        self.out.asm("griddepcontrol.launch_dependents;")

    def on_prefetch_line(self, op: PrefetchLine) -> None:
        address = f'"l"({self.base_of(op.root)} + {self.out.scalar(op.distance)})'
        self.out.asm("prefetch.global.L2 [%0];", inputs=[address], when=self.out.scalar(op.mask))

    def on_prefetch_maps(self, op: PrefetchMaps) -> None:
        for number in range(len(self.lowered.maps)):
            tensor_map = self.parameters.field(Argument("map", axis=number))
            self.out.asm("prefetch.tensormap [%0];", inputs=[f'"l"(&{tensor_map})'])

    def on_mbarrier_init(self, op: MbarrierInit) -> None:
        self.out.asm(f"mbarrier.init.shared::cta.b64 [%0], {op.count};", inputs=self.shared_addresses(op.address))

    def on_mbarrier_expect(self, op: MbarrierExpect) -> None:
        if op.arrives:
            text = f"mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], {op.nbytes};"
        else:
            text = f"mbarrier.expect_tx.relaxed.cta.shared::cta.b64 [%0], {op.nbytes};"
        self.out.asm(text, inputs=self.shared_addresses(op.address))

    def on_mbarrier_arrive(self, op: MbarrierArrive) -> None:
        text = "mbarrier.arrive.shared::cta.b64 _, [%0];"
        self.out.asm(text, inputs=self.shared_addresses(op.address), when=self.out.scalar(op.mask))

    def on_mbarrier_arrive_in(self, op: MbarrierArriveIn) -> None:
        out = self.out
        text = "{.reg .b32 r; mapa.shared::cluster.u32 r, %0, %1; mbarrier.arrive.shared::cluster.b64 _, [r];}"
        with out.braces(f"if ({out.scalar(op.mask)})"):
            out.asm(text, inputs=[*self.shared_addresses(op.address), f'"r"({out.scalar(op.block)})'])

    def on_mbarrier_wait(self, op: MbarrierWait) -> None:
        wait = "test_wait" if op.polls else "try_wait"
        text = f"{{.reg .pred p; WAIT: mbarrier.{wait}.parity.shared::cta.b64 p, [%0], %1; @!p bra WAIT;}}"
        self.out.asm(text, inputs=[*self.shared_addresses(op.address), f'"r"({self.out.scalar(op.parity)})'])
