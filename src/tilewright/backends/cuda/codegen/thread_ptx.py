"""Prints what thread kernels add: group operations, arrays, atomics and inline PTX."""

from __future__ import annotations

import itertools
import json
import math
from collections.abc import Callable, Iterator

from tilewright.backends.cuda.codegen.writer import Writer, c_type, from_bits, to_bits, word_type
from tilewright.dtypes import DType, bfloat16
from tilewright.ir.core import Op
from tilewright.ir.program import may_wait
from tilewright.ir.roots import Argument, Array, Root
from tilewright.ir.threads import BLOCK, WARP, ThreadProgram

SCOPES = {"block": "cta", "device": "gpu", "system": "sys"}
_LETTERS = {1: "h", 2: "h", 4: "r", 8: "l"}


class ThreadInstructions:
    """A method `on_x` prints an `x`, and gives its result's elements."""

    def __init__(self, out: Writer, argument: Callable[[Argument], str], lowered: ThreadProgram) -> None:
        self.out, self.argument, self.threads = out, argument, lowered.threads
        ops = lowered.program.body.walk()
        self._after_spin = set(itertools.dropwhile(lambda op: not _holds_spin(op), ops))
        self._looped = lowered.program.body.looped()
        self.locals: dict[Array, tuple[str, str]] = {}  # each one's name and declaration

    def _first(self, op: Op) -> list[str]:
        return [self.out.elements[arg][0] for arg in op.args]

    def _members(self, op: Op) -> str:
        """The lanes that arrive together. A whole warp's mask is a constant, which makes the instruction cheaper."""
        present, whole = min(op.attrs["present"], WARP), self.threads // WARP * WARP
        mask = "~0u" if present == WARP else f"{(1 << present) - 1}u << (threadIdx.x & {WARP - present})"
        if whole < self.threads:
            mask = f"({mask}) & (threadIdx.x < {whole} ? ~0u : {(1 << self.threads - whole) - 1}u)"
        return mask

    def _gathered(self, op: Op) -> str:
        """The members' mask, once they are together.

        ptxas may move an instruction's own wait for its warp above earlier stores, such as one that frees a lock on
        which other lanes spin. An explicit wait stays where it is.
        """
        if op in self._after_spin:
            # Given a run-time mask, ptxas copies a block's barrier, and synccheck then sees warps at different ones.
            self.out.line(f"__syncwarp({'' if op.attrs['size'] == BLOCK else self._members(op)});")
        return self._members(op)

    def _own_bits(self, op: Op, ballot: str) -> list[str]:
        size = op.attrs["size"]
        own = ballot if size >= WARP else f"{ballot} >> (threadIdx.x & {WARP - size}) & {(1 << size) - 1}u"
        return [self.out.declare("u32", own)]

    def on_sync(self, op: Op) -> None:
        if op.attrs["size"] == BLOCK:
            self._gathered(op)
        self.out.line("__syncthreads();" if op.attrs["size"] == BLOCK else f"__syncwarp({self._members(op)});")

    def on_vote(self, op: Op) -> list[str]:
        (flag,), members, is_block = self._first(op), self._gathered(op), op.attrs["size"] == BLOCK
        return self._own_bits(op, f"__syncthreads_or({flag})" if is_block else f"__ballot_sync({members}, {flag})")

    def on_match(self, op: Op) -> list[str]:
        return self._own_bits(op, f"__match_any_sync({self._gathered(op)}, {self._first(op)[0]})")

    def on_shuffle(self, op: Op) -> list[str]:
        out, dtype, (value, source) = self.out, op.result.dtype, self._first(op)
        name = "__shfl_sync" if op.attrs["mode"] == "index" else f"__shfl_{op.attrs['mode']}_sync"
        moved = f"{name}({self._gathered(op)}, {out.pack([value], dtype)[0]}, {source}, {op.attrs['size']})"
        return out.unpack([out.declare(c_type(word_type(dtype)), moved)], dtype, 1)

    def _in_shared(self, op: Op, dtype: DType) -> Iterator[tuple[str, str, str]]:
        """For each address: the type of what lies there, the place, and the mask.

        Unlike a tile's exchanges, these sit in the user's loops, which NVRTC optimises best as plain C++.
        """
        nbytes, count = dtype.size * op.attrs["width"], op.args[0].size
        word = min(word_type(dtype).size, nbytes)
        kind = f"Words<u{8 * word}, {nbytes // word}>"
        for address, mask in zip(self.out.elements[op.args[0]], self.out.spread(op.args[1], count), strict=True):
            yield kind, f"*({kind}*)(memory + {address})", mask

    def on_load_shared(self, op: Op) -> list[str]:
        out, dtype, width, elements = self.out, op.result.dtype, op.attrs["width"], []
        for kind, place, mask in self._in_shared(op, dtype):
            words = out.declare(kind, "{}")
            out.line(f"if ({mask}) {words} = {place};")
            word = word_type(dtype)  # a narrow access is widened, since PTX operands are whole words
            count = -(-dtype.size * width // word.size)
            elements += out.unpack([f"({c_type(word)}){words}.at[{i}]" for i in range(count)], dtype, width)
        return elements

    def on_store_shared(self, op: Op) -> None:
        out, dtype, width = self.out, op.args[2].dtype, op.attrs["width"]
        elements = out.spread(op.args[2], op.args[0].size * width)
        for i, (kind, place, mask) in enumerate(self._in_shared(op, dtype)):
            words = out.pack(elements[i * width : (i + 1) * width], dtype)
            cast = f"(u{8 * dtype.size * width})" * (dtype.size * width < 4)
            out.line(f"if ({mask}) {place} = {kind}{{{cast}{', '.join(words)}}};")

    def _local(self, root: Root) -> str:
        assert root.array is not None
        name = f"local{len(self.locals)}"
        return self.locals.setdefault(root.array, (name, f"{c_type(root.dtype)} {name}[{_length(root)}];"))[0]

    def on_allocate(self, op: Op) -> None:
        root = op.attrs["root"]
        self.out.line(f"clear({self._local(root)});")

    def on_load_local(self, op: Op) -> list[str]:
        (index, mask), name = self._first(op), self._local(op.attrs["root"])
        return [self.out.declare(c_type(op.result.dtype), f"{mask} ? {name}[{index}] : 0")]

    def on_store_local(self, op: Op) -> None:
        index, mask, value = self._first(op)
        self.out.line(f"if ({mask}) {self._local(op.attrs['root'])}[{index}] = {value};")

    def on_update(self, op: Op) -> list[str]:
        out, (root, operation, order), count = self.out, op.attrs.values(), op.result.size
        dtype, scope = root.dtype, "cta" if root.array else SCOPES[root.scope or "device"]
        if order == "seq_cst":
            out.asm(f"fence.sc.{scope};")
            order = {"load": "acquire", "store": "release"}.get(operation, "acq_rel")
        how, letter, word = f"{order}.{scope}.{root.space}", _LETTERS[dtype.size], f"u{max(dtype.bits, 16)}"
        results = []
        for place, mask, value, expected in zip(*(out.spread(arg, count) for arg in op.args), strict=True):
            base = "" if root.array else self.argument(Argument("pointer", root.name))
            address = f'"l"({base} + (u64){place} * {dtype.size})' if base else f'"r"(shared + {place})'
            value, expected = (f'"{letter}"(({word}){to_bits(x, dtype)})' for x in (value, expected))
            old = out.declare(word, "0")
            if op in self._looped and _is_retried(root, operation):
                # ptxas merges the retries with a loop that they begin, and then counts that loop's trips once for the
                # whole warp, which loses updates. A load that it can neither move nor drop keeps the two apart.
                out.asm(f"ld.volatile.shared.u{dtype.bits} %0, [%1];", [f'"+{letter}"({old})'], [address], mask)
            if operation == "load":
                text, inputs = f"ld.{how}.u{dtype.bits} %0, [%1];", []
            elif operation == "store":
                text, inputs = f"st.{how}.u{dtype.bits} [%1], %2;", [value]
            elif operation == "compare_exchange":
                text, inputs = f"atom.{how}.cas.b{dtype.bits} %0, [%1], %2, %3;", [expected, value]
            else:
                text, inputs = f"atom.{how}.{_atom_suffix(operation, dtype)} %0, [%1], %2;", [value]
            out.asm(
                text,
                [f'"{"=" if mask == "true" and operation != "store" else "+"}{letter}"({old})'],
                [address, *inputs],
                mask,
            )
            results.append(out.declare(c_type(dtype), from_bits(old, dtype)))
        return results

    def on_draw_number(self, op: Op) -> list[str]:
        return [self.out.declare("u32", f"atomicInc((u32*){self.argument(Argument('turns'))}, {self._first(op)[0]})")]

    def on_asm(self, op: Op) -> None:
        out, count = self.out, op.result.size if op.results else 1
        for result in op.results:
            out.elements[result] = []
        for i in range(count):
            names = [out.declare(_register(result.dtype)[0]) for result in op.results]
            outputs = [f'"={_register(r.dtype)[1]}"({name})' for r, name in zip(op.results, names, strict=True)]
            inputs = [f'"{_register(x.dtype)[1]}"(({_register(x.dtype)[0]}){out.spread(x, count)[i]})' for x in op.args]
            out.asm(json.dumps(op.attrs["text"])[1:-1], outputs, inputs)
            for result, name in zip(op.results, names, strict=True):
                out.elements[result].append(out.declare(c_type(result.dtype), name))


def _holds_spin(op: Op) -> bool:
    return op.is_loop and any(map(may_wait, op.walk()))


def _is_retried(root: Root, operation: str) -> bool:
    """Whether ptxas may make a loop of this atomic: shared memory computes only on 32-bit integers."""
    native = root.dtype.is_integer and root.dtype.size == 4
    return root.space == "shared" and not native and operation not in ("load", "store")


def _length(root: Root) -> int:
    assert root.array is not None
    return math.prod(root.array.sizes)


def _register(dtype: DType) -> tuple[str, str]:
    """The C type and the constraint with which inline PTX holds a value."""
    kind = c_type(dtype)
    if kind in ("float", "double"):
        return kind, kind[0]
    return f"{'i' if dtype.kind == 'int' else 'u'}{max(dtype.bits, 16)}", _LETTERS[dtype.size]


def add_suffix(dtype: DType) -> str:
    if not dtype.is_float:
        return f"add.u{dtype.bits}"
    return f"add.{'noftz.' * (dtype.size == 2)}{'b' * (dtype is bfloat16)}f{dtype.bits}"


def _atom_suffix(operation: str, dtype: DType) -> str:
    if operation in ("min", "max"):
        return f"{operation}.{'s' if dtype.kind == 'int' else 'u'}{dtype.bits}"
    return add_suffix(dtype) if operation == "add" else f"{operation[:4]}.b{dtype.bits}"
