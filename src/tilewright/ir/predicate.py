"""Turns the branches of a combining function into selects, so that it can run on many elements at once."""

from collections.abc import Sequence

from tilewright.dtypes import bool_
from tilewright.errors import CompileError
from tilewright.ir.core import Label, Op, Region, Value
from tilewright.ir.operations import POINTWISE
from tilewright.ir.rewrite import Rewriter


class _Predicator(Rewriter):
    def __init__(self) -> None:
        super().__init__()
        self.active = self.builder.true()
        self.arrived: dict[Label, tuple[Value, list[Value]]] = {}

    def rewrite(self, op: Op, args: list[Value]) -> Sequence[Value]:
        builder = self.builder
        if op.kind == "exit":
            reached, earlier = self.arrived.get(op.attrs["target"], (builder.const(False, bool_), args))
            merged = [builder.where(self.active, new, old) for new, old in zip(args, earlier, strict=True)]
            self.arrived[op.attrs["target"]] = builder.or_(reached, self.active), merged
            return []
        if op.kind in ("if", "scope"):
            entered = self.active
            conditions = [args[0], builder.apply("not", args[0])] if args else [entered]
            for condition, region in zip(conditions, op.regions, strict=True):
                self.active = builder.and_(entered, condition)
                self.inline(region.ops)
            self.active, results = self.arrived.get(op.attrs["label"], (entered, []))
            return results
        if op.kind not in POINTWISE | {"const", "argument", "block_index"} or op.result.shape:
            message = "a combining function can only compute with scalars: no loops, tiles, memory or checks"
            raise CompileError(message, "Move this outside the function.", op.location)
        return super().rewrite(op, args)


def without_branches(region: Region, label: Label) -> Region:
    """`region`, which leaves by exits to `label`, as straight-line code with one exit."""
    flat = _Predicator()
    flat.mapped = {arg: arg for op in region.walk() for arg in op.args}
    flat.builder.region.params = region.params
    flat.inline(region.ops)
    flat.builder.exit(label, flat.arrived[label][1])
    return flat.builder.region
