"""Prints the operations that are PTX instructions: memory, shuffles, tensor cores and the copy engine."""

from __future__ import annotations

from collections.abc import Callable

from tilewright.backends.cuda.codegen.thread_ptx import SCOPES, add_suffix
from tilewright.backends.cuda.codegen.writer import Writer, c_type, register_list, word_type
from tilewright.dtypes import DType, bfloat16, float8_e4m3fn, float8_e5m2, float16, int8, tfloat32, uint8
from tilewright.ir.core import Op
from tilewright.ir.ops.engines import SharedOperand, WgmmaGroup
from tilewright.ir.ops.threads import PrefetchL2
from tilewright.ir.roots import Argument, Root
from tilewright.ir.threads import WARPGROUP, ThreadProgram

_PTX_TYPES = {
    float16: "f16",
    bfloat16: "bf16",
    tfloat32: "tf32",
    int8: "s8",
    uint8: "u8",
    float8_e4m3fn: "e4m3",
    float8_e5m2: "e5m2",
}
_SWIZZLE_MODES = {128: 1, 64: 2, 32: 3}


class Instructions:
    """A method `on_x` prints an `x`, and gives its result's elements."""

    def __init__(self, out: Writer, argument: Callable[[Argument], str], lowered: ThreadProgram) -> None:
        self.out, self.argument = out, argument
        # `nc` needs memory that nothing writes while the kernel lives, and an early start overlaps the writer's end.
        self._input_space = "global" if lowered.starts_early else "global.nc"
        self.helpers: dict[str, str] = {}

    def _shared(self, op: Op, operand: int = 0) -> list[str]:
        return [f'"r"(shared + {address})' for address in self.out.elements[op.args[operand]]]

    def _global(self, op: Op) -> list[str]:
        root = op.attrs["root"]
        base = self.argument(Argument("pointer", root.name))
        return [f'"l"({base} + (u64){offset} * {root.dtype.size})' for offset in self.out.elements[op.args[0]]]

    def _load(
        self, op: Op, space: str, addresses: list[str], masks: list[str], fill: str, *, ordered: bool
    ) -> list[str]:
        out, dtype, width = self.out, op.result.dtype, op.attrs["width"]
        suffix, letter, count = _transfer(dtype, width)
        initial, elements = out.pack([fill] * width, dtype), []
        for address, mask in zip(addresses, masks, strict=True):
            words = [out.declare(c_type(word_type(dtype)), "" if mask == "true" else word) for word in initial]
            outputs = [f'"{"=" if mask == "true" else "+"}{letter}"({word})' for word in words]
            out.asm(
                f"ld.{space}{suffix} {register_list(0, count)}, [%{count}];", outputs, [address], mask, memory=ordered
            )
            elements += out.unpack(words, dtype, width)
        return elements

    def _store(self, op: Op, space: str, addresses: list[str]) -> None:
        out, values, width = self.out, op.args[2], op.attrs["width"]
        suffix, letter, count = _transfer(values.dtype, width)
        name = f"st.{space}{suffix}"
        if op.attrs.get("adds"):
            operation, _, element = add_suffix(values.dtype).rpartition(".")
            vector, pairs = f".v{count}" if count > 1 else "", "x2" if values.dtype.size == 2 else ""
            name = f"red.{space}.{operation}{vector}.{element}{pairs}"
        elements = out.spread(values, len(addresses) * width)
        for i, (address, mask) in enumerate(zip(addresses, out.spread(op.args[1], len(addresses)), strict=True)):
            words = [f'"{letter}"({word})' for word in out.pack(elements[i * width : (i + 1) * width], values.dtype)]
            out.asm(f"{name} [%0], {register_list(1, count) if count > 1 else '%1'};", (), [address, *words], mask)

    def on_load_global(self, op: Op) -> list[str]:
        addresses, root = self._global(op), op.attrs["root"]
        masks, (fill,) = self.out.spread(op.args[1], len(addresses)), self.out.elements[op.args[2]]
        return self._load(
            op, _space(root) if root.writable else self._input_space, addresses, masks, fill, ordered=root.writable
        )

    def on_store_global(self, op: Op) -> None:
        self._store(op, _space(op.attrs["root"]), self._global(op))

    def on_prefetch_l2(self, op: PrefetchL2) -> None:
        for address, mask in zip(self._global(op), self.out.spread(op.mask, op.offsets.size), strict=True):
            self.out.asm(f"cp.async.bulk.prefetch.L2.global [%0], {op.nbytes};", (), [address], mask, memory=False)

    def on_load_shared(self, op: Op) -> list[str]:
        return self._load(
            op, "shared", self._shared(op), self.out.spread(op.args[1], op.args[0].size), "0", ordered=True
        )

    def on_store_shared(self, op: Op) -> None:
        self._store(op, "shared", self._shared(op))

    def on_load_matrices(self, op: Op) -> list[str]:
        out, count, words = self.out, op.attrs["count"], []
        name = f"ldmatrix.sync.aligned.m8n8.x{count}{'.trans' * op.attrs['transposed']}.shared.b16"
        for address in self._shared(op):
            words += [out.declare("u32") for _ in range(count)]
            out.asm(f"{name} {register_list(0, count)}, [%{count}];", [f'"=r"({w})' for w in words[-count:]], [address])
        return out.unpack(words, op.result.dtype, op.result.size)

    def on_store_matrices(self, op: Op) -> None:
        out, count = self.out, op.attrs["count"]
        name = f"stmatrix.sync.aligned.m8n8.x{count}{'.trans' * op.attrs['transposed']}.shared.b16"
        words = [f'"r"({word})' for word in out.pack(out.elements[op.args[1]], op.args[1].dtype)]
        for i, address in enumerate(self._shared(op)):
            out.asm(f"{name} [%0], {register_list(1, count)};", (), [address, *words[i * count : (i + 1) * count]])

    def on_shuffle_xor(self, op: Op) -> list[str]:
        out, dtype, elements = self.out, op.result.dtype, self.out.elements[op.args[0]]
        distinct, kind = list(dict.fromkeys(elements)), c_type(word_type(dtype))
        words = [out.declare(kind, f"__shfl_xor_sync(~0u, {w}, {op.attrs['mask']})") for w in out.pack(distinct, dtype)]
        moved = dict(zip(distinct, out.unpack(words, dtype, len(distinct)), strict=False))
        return [moved[element] for element in elements]

    def on_mma(self, op: Op) -> list[str]:
        out, dtype, total = self.out, op.args[0].dtype, op.result.dtype
        left, right = (out.pack(out.elements[arg], dtype) for arg in op.args[:2])
        letter, sums = _accumulator(total)
        name = (
            f"mma.sync.aligned.m16n8k{32 // dtype.size}.row.col.{sums}.{_PTX_TYPES[dtype]}.{_PTX_TYPES[dtype]}.{sums}"
        )
        text = f"{name} {register_list(0, 4)}, {register_list(4, 4)}, {register_list(8, 2)}, {register_list(0, 4)};"
        results = [out.declare(c_type(total), element) for element in out.elements[op.args[2]]]
        for i, (a, b) in enumerate(op.attrs["fragments"]):
            inputs = [f'"r"({word})' for word in (*left[4 * a : 4 * a + 4], *right[2 * b : 2 * b + 2])]
            out.asm(text, [f'"+{letter}"({result})' for result in results[4 * i : 4 * i + 4]], inputs, memory=False)
        return results

    def on_wgmma(self, op: Op) -> list[str]:
        out, product, total = self.out, op.attrs["product"], op.result
        sums, unset = out.name(), {step.accumulator for step in product.steps if product.from_zero}
        initial = "" if unset else f" = {{{', '.join(out.elements[op.args[0]])}}}"
        out.line(f"{c_type(total.dtype)} {sums}[{total.size}]{initial};")
        right = self._descriptor(out.elements[op.args[2]][0], product.right)
        if product.left is None:
            words = [out.declare("u32", word) for word in out.pack(out.elements[op.args[1]], product.dtype)]
            self._pin(words, "r")
            lefts = [", ".join(words[step.left * product.dtype.size // 4 :][:4]) for step in product.steps]
        else:
            left = self._descriptor(out.elements[op.args[1]][0], product.left)
            lefts = [f"{left} + {step.left >> 4}" for step in product.steps]
        results = [f"{sums}[{i}]" for i in range(total.size)]
        if not unset:
            self._pin(results, _accumulator(total.dtype)[0])
        out.asm("wgmma.fence.sync.aligned;")
        for step, a in zip(product.steps, lefts, strict=True):
            function = self._wgmma_function(product, total.dtype, adds=step.accumulator not in unset)
            unset.discard(step.accumulator)
            out.line(f"{function}({sums} + {step.accumulator}, {a}, {right} + {step.right >> 4});")
        out.asm("wgmma.commit_group.sync.aligned;")
        return results

    def on_wgmma_wait(self, op: Op) -> None:
        self.out.asm(f"wgmma.wait_group.sync.aligned {op.attrs['pending']};")
        for arg, result in zip(op.args, op.results, strict=True):
            self.out.elements[result] = [self.out.declare(c_type(arg.dtype), x) for x in self.out.elements[arg]]
            self._pin(self.out.elements[result], _accumulator(arg.dtype)[0])

    def _pin(self, names: list[str], letter: str) -> None:
        """Stop the C++ compiler from moving uses of these registers across an asynchronous product."""
        self.out.asm("", [f'"+{letter}"({name})' for name in names])

    def _descriptor(self, address: str, operand: SharedOperand) -> str:
        leading = operand.box_stride if operand.transposed else 16
        rest = (leading >> 4 & 0x3FFF) << 16 | 8 * operand.swizzle >> 4 << 32 | _SWIZZLE_MODES[operand.swizzle] << 62
        return self.out.define("u64", f"matrix_descriptor(shared + {address}, {rest:#x}ull)")

    def _wgmma_function(self, product: WgmmaGroup, total: DType, *, adds: bool) -> str:
        count, (letter, sums), kind = product.columns // 2, _accumulator(total), _PTX_TYPES[product.dtype]
        if product.left is None:
            params, left, inputs = (
                "u32 a0, u32 a1, u32 a2, u32 a3",
                register_list(count, 4),
                ['"r"(a0), "r"(a1), "r"(a2), "r"(a3)'],
            )
        else:
            params, left, inputs = "u64 a", f"%{count}", ['"l"(a)']
        assert product.dtype.is_float or not product.subtracts, "an integer wgmma cannot negate its product"
        options = ["-1" if product.subtracts else "1", "1"] if product.dtype.is_float else []
        if product.dtype.size == 2:
            options += [f"{operand.transposed:d}" for operand in (product.left, product.right) if operand]
        right = f"%{count + (1 if product.left else 4)}"
        name = f"wgmma.mma_async.sync.aligned.m64n{product.columns}k{32 // product.dtype.size}.{sums}.{kind}.{kind}"
        text = f"{name} {', '.join([register_list(0, count), left, right, 'p', *options])};"
        outputs = ", ".join(f'"{"+" if adds else "="}{letter}"(d[{i}])' for i in range(count))
        body = (
            f'asm volatile("{{.reg .pred p; setp.ne.b32 p, {adds:d}, 0; {text}}}" : {outputs} : {inputs[0]}, "l"(b));'
        )
        definition = f"({c_type(total)}* d, {params}, u64 b) {{ {body} }}"
        return self.helpers.setdefault(definition, f"wgmma{len(self.helpers)}")

    def on_proxy_fence(self, op: Op) -> None:
        self.out.asm("fence.proxy.async.shared::cta;")

    def on_set_registers(self, op: Op) -> None:
        self.out.asm(f"setmaxnreg.{'inc' if op.attrs['grow'] else 'dec'}.sync.aligned.u32 {op.attrs['count']};")

    def on_mbarrier_init(self, op: Op) -> None:
        self.out.asm(f"mbarrier.init.shared::cta.b64 [%0], {op.attrs['count']};", (), self._shared(op))

    def on_mbarrier_expect(self, op: Op) -> None:
        self.out.asm(f"mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], {op.attrs['nbytes']};", (), self._shared(op))

    def on_mbarrier_arrive(self, op: Op) -> None:
        self.out.asm("mbarrier.arrive.shared::cta.b64 _, [%0];", (), self._shared(op), self.out.elements[op.args[1]][0])

    def on_mbarrier_wait(self, op: Op) -> None:
        text = "{.reg .pred p; WAIT: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra WAIT;}"
        self.out.asm(text, (), [*self._shared(op), f'"r"({self.out.elements[op.args[1]][0]})'])

    def on_mbarrier_arrive_in(self, op: Op) -> None:
        mask, block = (self.out.elements[arg][0] for arg in op.args[1:])
        text = "{.reg .b32 r; mapa.shared::cluster.u32 r, %0, %1; mbarrier.arrive.shared::cluster.b64 _, [r];}"
        with self.out.braces(f"if ({mask})"):
            self.out.asm(text, (), [*self._shared(op), f'"r"({block})'])

    def _box(self, op: Op, first: int) -> tuple[str, list[str]]:
        """The start of a TMA instruction's name, and its descriptor and coordinates."""
        coordinates = [f'"r"({self.out.elements[arg][0]})' for arg in op.args[first:]]
        descriptor = f'"l"(&{self.argument(Argument("map", axis=op.attrs["map"]))})'
        return f"cp.async.bulk.tensor.{len(coordinates)}d", [descriptor, *coordinates]

    def on_tma_load(self, op: Op) -> None:
        (name, box), receivers = self._box(op, 3), self.out.elements[op.args[2]][0]
        name += ".shared::cluster.global.mbarrier::complete_tx::bytes"
        operands, inputs = (
            f"[%0], [%2, {register_list(3, len(box) - 1)}], [%1]",
            [*self._shared(op), *self._shared(op, 1), *box],
        )
        if op.args[2].constant == 0:
            self.out.asm(f"{name} {operands};", (), inputs)
        else:
            self.out.asm(
                f"{name}.multicast::cluster {operands}, %{len(inputs)};", (), [*inputs, f'"h"((u16){receivers})']
            )

    def on_tma_store(self, op: Op) -> None:
        name, box = self._box(op, 2)
        text = f"{name}.global.shared::cta.bulk_group [%1, {register_list(2, len(box) - 1)}], [%0];"
        with self.out.braces(f"if ({self.out.elements[op.args[1]][0]})"):
            self.out.asm(f"{text} cp.async.bulk.commit_group;", (), [*self._shared(op), *box])

    def on_tma_store_wait(self, op: Op) -> None:
        self.out.asm(f"cp.async.bulk.wait_group.read {op.attrs['pending']};", when=self.out.elements[op.args[0]][0])

    def on_cluster_barrier(self, op: Op) -> None:
        self.out.asm("barrier.cluster.arrive; barrier.cluster.wait;")

    def on_await_earlier_launch(self, op: Op) -> None:
        self.out.asm("griddepcontrol.wait; griddepcontrol.launch_dependents;")

    def on_ping_pong_wait(self, op: Op) -> None:
        verb, warpgroup = "sync" if op.kind == "ping_pong_wait" else "arrive", self.out.elements[op.args[0]][0]
        self.out.asm(f"bar.{verb} %0, {2 * WARPGROUP};", (), [f'"r"(2 + {warpgroup})'])

    on_ping_pong_signal = on_ping_pong_wait

    def on_known_uniform(self, op: Op) -> list[str]:
        return [self.out.declare(c_type(op.result.dtype), f"__shfl_sync(~0u, {self.out.elements[op.args[0]][0]}, 0)")]


def _space(root: Root) -> str:
    return f"relaxed.{SCOPES[root.scope]}.global" if root.scope else "global"


def _transfer(dtype: DType, width: int) -> tuple[str, str, int]:
    """For an access of `width` elements: the instruction's suffix, the registers' constraint, and their count."""
    nbytes, word = dtype.size * width, word_type(dtype)
    count = max(nbytes // word.size, 1)
    suffix = f".u{8 * nbytes}" if count == 1 else f".v{count}.u{word.bits}"
    return suffix, "l" if word.size == 8 else "r", count


def _accumulator(dtype: DType) -> tuple[str, str]:
    return ("f", "f32") if dtype.is_float else ("r", "s32")
