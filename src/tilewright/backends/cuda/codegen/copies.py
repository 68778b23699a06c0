"""Prints `cp.async`, and what waits for it."""

from __future__ import annotations

import itertools

from tilewright.backends.cuda.codegen.base import OpPrinter
from tilewright.backends.cuda.target import VECTOR_BYTES
from tilewright.dtypes import bool_
from tilewright.ir.ops.copies import CpAsync, CpAsyncArrive, CpAsyncCommit, CpAsyncWait


class Copies(OpPrinter):
    def on_cp_async(self, op: CpAsync) -> None:
        out, size = self.out, op.root.dtype.size
        nbytes = op.width * size
        cache = "cg" if nbytes == VECTOR_BYTES else "ca"  # only whole vectors can pass L1 by
        copy = f"cp.async.{cache}.shared.global [%0], [%1], {nbytes}"
        if op.valid.dtype is bool_:
            text, scale = f"{{.reg .pred ignored; setp.eq.b32 ignored, %2, 0; {copy}, ignored;}}", 1
        else:
            text, scale = f"{copy}, %2;", size
        targets, sources = self.shared_addresses(op.addresses), self.global_addresses(op.root, op.offsets)
        counts, masks = (out.broadcast(value, len(targets)) for value in (op.valid, op.mask))
        for mask, run in itertools.groupby(range(len(targets)), masks.__getitem__):
            with out.braces(f"if ({mask})"):
                for i in run:
                    out.asm(text, inputs=[targets[i], sources[i], f'"r"((int){counts[i]} * {scale})'])

    def on_cp_async_arrive(self, op: CpAsyncArrive) -> None:
        self.out.asm("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];", inputs=self.shared_addresses(op.address))

    def on_cp_async_commit(self, op: CpAsyncCommit) -> None:
        self.out.asm("cp.async.commit_group;")

    def on_cp_async_wait(self, op: CpAsyncWait) -> None:
        self.out.asm(f"cp.async.wait_group {op.pending};")
