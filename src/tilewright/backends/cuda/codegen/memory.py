"""Prints plain loads and stores of global memory, shared memory and a thread's local arrays."""

from __future__ import annotations

import math
from typing import NamedTuple

from tilewright.backends.cuda.codegen.atomics import PTX_SCOPES, addition
from tilewright.backends.cuda.codegen.base import Context, OpPrinter
from tilewright.backends.cuda.codegen.c_types import INTEGER_CONSTRAINTS, c_type, word_type
from tilewright.backends.cuda.codegen.writer import Writer, bind, chunks, register_list
from tilewright.dtypes import DType
from tilewright.ir.ops.memory import Allocate
from tilewright.ir.ops.threads import (
    LoadGlobal,
    LoadLocal,
    LoadShared,
    StoreCluster,
    StoreGlobal,
    StoreLocal,
    StoreShared,
)
from tilewright.ir.roots import Array, Root


class _Vector(NamedTuple):
    """The `width` elements that one instruction moves."""

    dtype: DType
    width: int

    @property
    def nbytes(self) -> int:
        return self.dtype.size * self.width

    @property
    def word(self) -> DType:
        return word_type(self.dtype)

    @property
    def word_count(self) -> int:
        return max(self.nbytes // self.word.size, 1)

    @property
    def constraint(self) -> str:
        return INTEGER_CONSTRAINTS[self.word.size]

    @property
    def ptx_type(self) -> str:
        return f"u{8 * self.nbytes}" if self.word_count == 1 else f"v{self.word_count}.u{self.word.bits}"

    @property
    def cpp_type(self) -> str:
        return f"Words<u{8 * min(self.word.size, self.nbytes)}, {self.word_count}>"


class ClusterMemory(OpPrinter):
    def on_store_cluster(self, op: StoreCluster) -> None:
        out, vector = self.out, _Vector(op.values.dtype, op.width)
        for rank in range(self.lowered.cluster):
            base = out.declare("u32")
            out.asm(
                f"mapa.shared::cluster.u32 %0, %1, {rank};", [f'"=r"({base})'], ['"r"(shared)'], clobbers_memory=False
            )
            addresses = [f'"r"({base} + {address})' for address in out.elements[op.addresses]]
            if op.counted_by:
                kind = vector.ptx_type.replace("u", "b")
                instruction = f"st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.{kind}"
                _store(out, op, instruction, addresses, f'"r"({base} + {out.scalar(op.counted_by[0])})')
            else:
                _store(out, op, f"st.shared::cluster.{vector.ptx_type}", addresses)


class GlobalMemory(OpPrinter):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        program = context.lowered.program
        self._in_users_loops = program.body.looped() if program.threads else set()

    def on_load_global(self, op: LoadGlobal) -> list[str]:
        if op in self._in_users_loops and op.mask.constant and not (op.root.writable or self.lowered.starts_early):
            return self._load_as_cpp(op)
        if op.root.writable:
            space = _coherent_space(op.root)
        elif self.lowered.starts_early:
            space = "global"  # `nc` needs memory that nothing writes, and an early start overlaps the writer's end
        else:
            space = "global.nc"
        addresses = self.global_addresses(op.root, op.offsets)
        return _load(self.out, op, space, addresses, self.out.scalar(op.fill), is_ordered=op.root.writable)

    def _load_as_cpp(self, op: LoadGlobal) -> list[str]:
        """NVRTC sees through no inline PTX, so only this lets it unroll the loop and start loads early as it likes."""
        out, vector = self.out, _Vector(op.result.dtype, op.width)
        word, count = vector.word, vector.word_count
        ctype = f"u{8 * vector.nbytes}" if count == 1 else f"{'uint' if word.size == 4 else 'ulonglong'}{count}"
        elements = []
        for offset in out.elements[op.offsets]:
            address = f"(const u{op.root.dtype.bits}*){self.base_of(op.root)} + {offset}"
            loaded = out.declare(ctype, f"__ldg((const {ctype}*)({address}))")
            words = [f"({c_type(word)}){loaded}"] if count == 1 else [f"{loaded}.{part}" for part in "xyzw"[:count]]
            elements += out.unpack(words, vector.dtype, vector.width)
        return elements

    def on_store_global(self, op: StoreGlobal) -> None:
        vector = _Vector(op.values.dtype, op.width)
        space = _coherent_space(op.root)
        instruction = _reduction(space, vector) if op.adds else f"st.{space}.{vector.ptx_type}"
        _store(self.out, op, instruction, self.global_addresses(op.root, op.offsets))


class SharedMemoryAsPtx(OpPrinter):
    """For tile kernels, whose accesses the compiler has already put in order."""

    def on_load_shared(self, op: LoadShared) -> list[str]:
        return _load(self.out, op, "shared", self.shared_addresses(op.addresses), "0", is_ordered=True)

    def on_store_shared(self, op: StoreShared) -> None:
        vector = _Vector(op.values.dtype, op.width)
        _store(self.out, op, f"st.shared.{vector.ptx_type}", self.shared_addresses(op.addresses))


class SharedMemoryAsCpp(OpPrinter):
    """For thread kernels, whose accesses sit in the user's loops, which NVRTC optimises best as plain C++."""

    def on_load_shared(self, op: LoadShared) -> list[str]:
        out = self.out
        vector = _Vector(op.result.dtype, op.width)
        elements = []
        for place, mask in self._places(op, vector):
            loaded = out.declare(vector.cpp_type, "{}")
            out.line(f"if ({mask}) {loaded} = {place};")
            word = vector.word  # a narrow access is widened, since PTX operands are whole words
            words = [f"({c_type(word)}){loaded}.at[{i}]" for i in range(vector.word_count)]
            elements += out.unpack(words, vector.dtype, vector.width)
        return elements

    def on_store_shared(self, op: StoreShared) -> None:
        out = self.out
        vector = _Vector(op.values.dtype, op.width)
        narrowing = f"(u{8 * vector.nbytes})" if vector.nbytes < 4 else ""
        groups = chunks(out.broadcast(op.values, op.addresses.size * op.width), op.width)
        for (place, mask), group in zip(self._places(op, vector), groups, strict=True):
            words = ", ".join(out.pack(group, vector.dtype))
            out.line(f"if ({mask}) {place} = {vector.cpp_type}{{{narrowing}{words}}};")

    def _places(self, op: LoadShared | StoreShared, vector: _Vector) -> list[tuple[str, str]]:
        """List each access's lvalue and mask."""
        places = [f"*({vector.cpp_type}*)(memory + {address})" for address in self.out.elements[op.addresses]]
        return list(zip(places, self.out.broadcast(op.mask, len(places)), strict=True))


class LocalArrays(OpPrinter):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._names: dict[Array, str] = {}

    def on_allocate(self, op: Allocate) -> None:
        self.out.line(f"clear({self._name(op.root)});")

    def on_load_local(self, op: LoadLocal) -> list[str]:
        out = self.out
        element = f"{self._name(op.root)}[{out.scalar(op.index)}]"
        return [out.declare(c_type(op.result.dtype), f"{out.scalar(op.mask)} ? {element} : 0")]

    def on_store_local(self, op: StoreLocal) -> None:
        out = self.out
        element = f"{self._name(op.root)}[{out.scalar(op.index)}]"
        out.line(f"if ({out.scalar(op.mask)}) {element} = {out.scalar(op.value)};")

    def _name(self, root: Root) -> str:
        """Return an array's name, declaring it on first use."""
        array = root.array
        assert array is not None
        if array not in self._names:
            name = self._names[array] = f"local{len(self._names)}"
            self.context.declarations.append(f"{c_type(root.dtype)} {name}[{math.prod(array.sizes)}];")
        return self._names[array]


def _load(
    out: Writer, op: LoadGlobal | LoadShared, space: str, addresses: list[str], fill: str, *, is_ordered: bool
) -> list[str]:
    """Print an `ld` for each address. Only an ordered one keeps its place among other accesses to memory."""
    vector = _Vector(op.result.dtype, op.width)
    text = f"ld.{space}.{vector.ptx_type} {register_list(0, vector.word_count)}, [%{vector.word_count}];"
    fill_words = out.pack([fill] * vector.width, vector.dtype)
    elements = []
    for address, mask in zip(addresses, out.broadcast(op.mask, len(addresses)), strict=True):
        if mask == "true":
            words = [out.declare(c_type(vector.word)) for _ in fill_words]
            outputs = bind(f"={vector.constraint}", words)
        else:
            words = [out.declare(c_type(vector.word), word) for word in fill_words]
            outputs = bind(f"+{vector.constraint}", words)
        out.asm(text, outputs, [address], when=mask, clobbers_memory=is_ordered)
        elements += out.unpack(words, vector.dtype, vector.width)
    return elements


def _store(
    out: Writer, op: StoreGlobal | StoreShared | StoreCluster, instruction: str, addresses: list[str], *barrier: str
) -> None:
    vector = _Vector(op.values.dtype, op.width)
    source = register_list(1, vector.word_count) if vector.word_count > 1 else "%1"
    counting = f", [%{1 + vector.word_count}]" if barrier else ""
    masks = out.broadcast(op.mask, len(addresses))
    groups = chunks(out.broadcast(op.values, len(addresses) * op.width), op.width)
    for address, mask, group in zip(addresses, masks, groups, strict=True):
        words = bind(vector.constraint, out.pack(group, vector.dtype))
        out.asm(f"{instruction} [%0], {source}{counting};", inputs=[address, *words, *barrier], when=mask)


def _reduction(space: str, vector: _Vector) -> str:
    """Spell the `red` that adds a vector, each element atomically."""
    operation, element = addition(vector.dtype)
    if vector.dtype.size == 2:
        element += "x2"
    if vector.word_count > 1:
        element = f"v{vector.word_count}.{element}"
    return f"red.{space}.{operation}.{element}"


def _coherent_space(root: Root) -> str:
    return f"relaxed.{PTX_SCOPES[root.scope]}.global" if root.scope else "global"
