"""Prints the bulk asynchronous copies of the Tensor Memory Accelerator."""

from __future__ import annotations

from tilewright.backends.cuda.codegen.base import OpPrinter
from tilewright.backends.cuda.codegen.writer import bind, register_list
from tilewright.ir.ops.engines import TmaLoad, TmaStore, TmaStoreWait
from tilewright.ir.roots import Argument


class Tma(OpPrinter):
    def on_tma_load(self, op: TmaLoad) -> None:
        rank = len(op.coordinates)
        space = "cta" if op.is_local else "cluster"
        instruction = f"cp.async.bulk.tensor.{rank}d.shared::{space}.global.mbarrier::complete_tx::bytes"
        operands = f"[%0], [%2, {register_list(3, rank)}], [%1]"
        inputs = [*self.shared_addresses(op.address), *self.shared_addresses(op.barrier), *self._box(op)]
        if op.receivers.constant != 0:
            instruction += ".multicast::cluster"
            operands += f", %{len(inputs)}"
            inputs.append(f'"h"((u16){self.out.scalar(op.receivers)})')
        # Only lane 0 comes here. Unless ptxas is told so, it puts a loop over the lanes round each copy.
        self.out.asm(f"{{.reg .pred p; elect.sync _|p, 1; @p {instruction} {operands};}}", inputs=inputs)

    def on_tma_store(self, op: TmaStore) -> None:
        rank = len(op.coordinates)
        tensor = f"async.bulk.tensor.{rank}d.global.shared::cta"
        instruction = f"cp.reduce.{tensor}.add" if op.adds else f"cp.{tensor}"
        copy = f"{instruction}.bulk_group [%1, {register_list(2, rank)}], [%0];"
        inputs = [*self.shared_addresses(op.address), *self._box(op)]
        with self.out.braces(f"if ({self.out.scalar(op.mask)})"):
            self.out.asm(f"{copy} cp.async.bulk.commit_group;", inputs=inputs)

    def on_tma_store_wait(self, op: TmaStoreWait) -> None:
        self.out.asm(f"cp.async.bulk.wait_group.read {op.pending};", when=self.out.scalar(op.mask))

    def _box(self, op: TmaLoad | TmaStore) -> list[str]:
        """Spell the operands that name a box: the tensor map, then the coordinates."""
        tensor_map = self.parameters.field(Argument("map", axis=op.map))
        return [f'"l"(&{tensor_map})', *bind("r", [self.out.scalar(x) for x in op.coordinates])]
