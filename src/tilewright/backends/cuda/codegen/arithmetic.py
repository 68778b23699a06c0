"""Prints element-wise operations and conversions."""

from __future__ import annotations

from tilewright.backends.cuda.codegen.writer import Writer, c_type, from_bits, to_bits
from tilewright.dtypes import DType, bfloat16, bool_, float16, float32, float64, tfloat32
from tilewright.ir.core import Op, Region, users
from tilewright.ir.elementwise import ELEMENTWISE

_ROUGH = ("exp", "div", "erf")
_PASSING_ON = ("add", "sub", "mul", "div", "fma", "neg", "pick", "join")
# NVRTC compares 64-bit sums with each other, which for a few thousand takes minutes. It cannot see into later ones.
_MAX_VISIBLE_SUMS = 256


def rounded_later(body: Region) -> set[Op]:
    """The operations whose results go only, through plain arithmetic, into floats of 16 bits or fewer."""
    readers, found = users(body), set()
    for op in reversed(list(body.walk())):
        if op.kind in (*_ROUGH, *_PASSING_ON) and op.result.dtype is float32:
            narrowing = (r for r in readers.get(op.result, []) if r.kind == "cast" and r.result.dtype.is_float)
            ends = {reader for reader in narrowing if reader.result.dtype.size <= 2}
            if all(r in ends or (r in found and r.kind in _PASSING_ON) for r in readers.get(op.result, [])):
                found.add(op)
    return found


def elementwise(out: Writer, op: Op, *, roughly: bool) -> list[str]:
    dtype, kind = op.args[-1].dtype, c_type(op.result.dtype)
    rows = list(zip(*(out.spread(arg, op.result.size) for arg in op.args), strict=True))
    if op.kind == "div" and dtype is float32 and 4 * len({b for _, b in rows}) <= len(set(rows)):
        name = "divide_roughly" if roughly else "divide"
        return [out.define(kind, f"{name}({a}, {out.define('Divisor', f'prepare_divisor({b})')})") for a, b in rows]
    if roughly and op.kind in _ROUGH:
        return [out.define(kind, f"{op.kind}_roughly({', '.join(row)})") for row in rows]
    spelling = ELEMENTWISE[op.kind].spelling(dtype) or ""
    if op.kind == "add" and dtype.is_integer and dtype.size == 8:
        out.wide_sums += len(set(rows))
        spelling = "opaque_sum({0}, {1})" if out.wide_sums > _MAX_VISIBLE_SUMS else spelling
    names = {"T": c_type(dtype), "U": f"u{max(dtype.bits, 32)}", "bits": dtype.bits}
    if op.kind == "where":  # on a constant table, as in a scan, this is only a renaming
        return [{"true": a, "false": b}.get(c) or out.define(kind, spelling.format(c, a, b)) for c, a, b in rows]
    return [out.define(kind, spelling.format(*row, **names)) for row in rows]


def bitcast(out: Writer, op: Op) -> list[str]:
    source, target = op.args[0].dtype, op.result.dtype
    return [out.define(c_type(target), from_bits(to_bits(x, source), target)) for x in out.elements[op.args[0]]]


def cast(out: Writer, op: Op) -> list[str]:
    source, target, elements = op.args[0].dtype, op.result.dtype, out.elements[op.args[0]]
    if source.is_float and source.size < 4:
        elements = [out.define("float", f"from_{source}({x})") for x in elements]
    if source.is_integer and source.size < 4 and target.is_float:
        source, elements = float32, [out.define("float", f"from_small_integer({x})") for x in elements]
    if not target.is_float or target in (float32, float64):
        return [out.define(c_type(target), _to_wide(x, source, target)) for x in elements]
    if source is float64 or (source.is_integer and source.size >= 4):
        wide = "double" if source is float64 else "i64" if source.kind == "int" else "u64"
        elements = [out.define("float", f"round_to_odd(({wide}){x})") for x in elements]
    if target not in (float16, bfloat16):
        return [out.define("float" if target is tfloat32 else "u8", f"to_{target}({x})") for x in elements]
    # One instruction converts two, and leaves them packed as stores and tensor cores want them.
    pairs = zip(elements[::2], elements[1::2] or elements, strict=True)
    return out.unpack([out.define("u32", f"pair_{target}({a}, {b})") for a, b in pairs], target, len(elements))


def _to_wide(x: str, source: DType, target: DType) -> str:
    if target is bool_:
        return f"{x} != 0"
    if not source.is_float or target.is_float:
        return f"({c_type(target)}){x}"
    # The instructions saturate, but only some of them take NaN to 0.
    name = {"i64": "ll", "u64": "ull", "u32": "uint"}.get(c_type(target), "int")
    converted = f"__{'double' if source is float64 else 'float'}2{name}_rz({x})"
    if target.size < 4:
        converted = f"max(min({converted}, {target.limits[1]}), {target.limits[0]})"
    return f"{x} != {x} ? 0 : {converted}"
