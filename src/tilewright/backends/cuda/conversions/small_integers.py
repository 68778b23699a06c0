"""A pass on thread IR that converts small integers with magic numbers. It changes no result.

Where a conversion goes on into 16-bit arithmetic, as in `(w - 8) * scale`, that is done on the pairs too. The language
computes it in float32 and rounds, which is the same: float32 has over twice the bits, so rounding twice does no harm.
"""

from __future__ import annotations

from tilewright.backends.cuda.conversions import magic
from tilewright.backends.cuda.conversions.fields import Ranges
from tilewright.backends.cuda.thread_builder import ThreadBuilder
from tilewright.dtypes import DType, bfloat16, float16, float32, int32, uint8
from tilewright.ir.core import Region, Value, users
from tilewright.ir.ops.threads import Pick
from tilewright.ir.ops.values import Apply, Cast
from tilewright.ir.threads import ThreadProgram
from tilewright.safety.bounds.intervals import within

_EXACT_IN_FLOAT32 = 1 << 24


def convert_small_integers(lowered: ThreadProgram) -> None:
    """Change the program in place, and leave what is no longer used for `prune`."""
    body = lowered.program.body
    if not any(map(_is_from_integer, (op.result for op in body.find(Cast)))):
        return
    converter = _Converter(body, lowered.threads)
    converter.visit(body)
    for op in body.walk():
        op.set_operands([converter.replaced.get(operand, operand) for operand in op.operands])


def _is_from_integer(value: Value) -> bool:
    return isinstance(value.op, Cast) and value.op.source.dtype.is_integer and value.dtype.is_float


class _Converter:
    """Puts each replacement after the cast that it stands for. The old operations are not touched meanwhile."""

    def __init__(self, body: Region, threads: int) -> None:
        self.replaced: dict[Value, Value] = {}
        self._threads = threads
        self._ranges = Ranges(body)
        self._users = users(body)

    def visit(self, region: Region) -> None:
        old, region.ops = region.ops, []
        for op in old:
            region.ops.append(op)
            for inner in op.regions:
                self.visit(inner)
            if isinstance(op, Cast) and op.result.dtype.is_float and op.result.dtype.size <= 4:
                emit = ThreadBuilder(self._threads)
                emit.location = op.location
                if (faster := self._convert(emit, op.source, op.result.dtype)) is not None:
                    region.ops += emit.region.ops
                    self.replaced[op.result] = faster

    def _convert(self, emit: ThreadBuilder, source: Value, dtype: DType) -> Value | None:
        if dtype in (float16, bfloat16) and source.size % 2 == 0:
            if source.dtype.is_integer:
                words = self._pairs(emit, source, tuple(range(source.size)), dtype)
            else:
                words = self._paired_arithmetic(emit, source, dtype)
            if words is not None:
                return magic.unpack(emit, words, dtype)
        if not source.dtype.is_integer or self._ranges.magnitude(source) > _EXACT_IN_FLOAT32:
            return None
        # A lone conversion is one instruction, which is not worth replacing.
        single = magic.as_float32(emit, self._ranges.field(source)) if source.shape else None
        if single is None and dtype is not float32 and source.dtype.size >= 4:
            single = emit.cast(source, float32)  # exact, so it needs no care against rounding twice
        return None if single is None else emit.cast(single, dtype)

    def _pairs(self, emit: ThreadBuilder, integers: Value, registers: tuple[int, ...], dtype: DType) -> Value | None:
        """These registers of a vector of integers as `dtype`, in pairs."""
        if (words := self._less_zero_points(emit, integers, registers, dtype)) is not None:
            return words
        field = self._ranges.field(integers)
        return magic.as_pairs(emit, field._replace(source=emit.pick(field.source, registers)), dtype)

    def _less_zero_points(
        self, emit: ThreadBuilder, integers: Value, registers: tuple[int, ...], dtype: DType
    ) -> Value | None:
        """For `w - z`, where each `z` serves many: one subtraction takes off both `z` and the magic number."""
        if integers.op.kind != "sub" or not self._ranges.never_wraps(integers):
            return None
        left, right = integers.op.operands
        zeros = right.op.source if isinstance(right.op, Pick) else right
        if zeros.size >= left.size or zeros.constant is not None:
            return None
        field = self._ranges.field(left)
        offset = magic.free_offset(field, dtype)
        moved = offset - field.offset
        if max(abs(end + moved) for end in self._ranges.of(zeros)) > 2 << magic.FRACTION_BITS[dtype]:
            return None
        words = magic.as_pairs(emit, field._replace(source=emit.pick(field.source, registers), offset=offset), dtype)
        if words is None:
            return None
        chosen = [right.op.registers[i] for i in registers] if isinstance(right.op, Pick) else registers
        if self._ranges.of(zeros)[0] + moved >= 1 << magic.FRACTION_BITS[dtype]:
            subtrahends = magic.in_first_binade(emit, emit.pick(zeros, chosen), moved, dtype)
        else:
            floats = emit.cast(emit.cast(emit.add(emit.cast(zeros, int32), moved), float32), dtype)
            subtrahends = magic.pack(emit, emit.pick(floats, chosen))
        return emit.apply(f"sub_{dtype}x2", words, subtrahends)

    def _paired_arithmetic(self, emit: ThreadBuilder, value: Value, dtype: DType) -> Value | None:
        """Compute a float32 sum, difference or product, of which only the rounding to `dtype` is wanted, in pairs."""
        op = value.op
        if not isinstance(op, Apply) or op.kind not in ("add", "sub", "mul") or value.dtype is not float32:
            return None
        if len(self._users[value]) > 1 or not any(map(self._is_converted, op.inputs)):
            return None
        if op.kind == "mul" and (words := self._scaled_down(emit, op, dtype)) is not None:
            return words
        left, right = (self._exact_pairs(emit, operand, value.size, dtype) for operand in op.inputs)
        if left is None or right is None:
            return None
        return emit.apply(f"{op.kind}_{dtype}x2", left, right)

    def _scaled_down(self, emit: ThreadBuilder, product: Apply, dtype: DType) -> Value | None:
        """For `(w - z) * factor`, where that is a constant."""
        floats, factor = product.inputs
        if factor.constant is None or not _is_from_integer(floats):
            return None
        (integers,) = floats.op.operands
        if integers.op.kind != "sub" or not self._ranges.never_wraps(integers):
            return None
        codes, zeros = integers.op.operands
        if codes.size != integers.size or not within(self._ranges.of(zeros), uint8.limits):
            return None
        zeros = emit.broadcast(zeros, codes.shape)
        return magic.as_subnormals(emit, self._ranges.field(codes), zeros, float(factor.constant), dtype)

    def _is_converted(self, value: Value) -> bool:
        return _is_from_integer(value) or (isinstance(value.op, Cast) and value.op.source in self.replaced)

    def _exact_pairs(self, emit: ThreadBuilder, value: Value, count: int, dtype: DType) -> Value | None:
        """A float32 operand as `count` elements of `dtype`, in pairs, if that type surely holds it."""
        registers = tuple(range(value.size))
        if isinstance(value.op, Pick):
            registers = value.op.registers
            value = value.op.source
        registers *= count // len(registers)  # a scalar serves them all
        if value.constant is not None:
            return magic.constant_pair(emit, value.constant, dtype)
        op = value.op
        if not isinstance(op, Cast):
            return None
        if op.source.dtype is dtype:
            return magic.pack(emit, emit.pick(op.source, registers))
        if op.source.dtype.is_integer and self._ranges.magnitude(op.source) <= 2 << magic.FRACTION_BITS[dtype]:
            return self._pairs(emit, op.source, registers, dtype)
        return None
