"""Writes lines of CUDA C++. Every register is a variable of its own, so a value is a list of C expressions."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from tilewright.dtypes import DType, bool_, float32, float64, tfloat32, uint32, uint64
from tilewright.errors import Location
from tilewright.ir.core import Value


def c_type(dtype: DType) -> str:
    named = {bool_: "bool", float32: "float", tfloat32: "float", float64: "double"}
    return named.get(dtype) or f"{'i' if dtype.kind == 'int' else 'u'}{dtype.bits}"


def to_bits(element: str, dtype: DType) -> str:
    return {"float": "__float_as_uint({})", "double": "(u64)__double_as_longlong({})"}.get(
        c_type(dtype), f"(u{dtype.bits}){{}}"
    ).format(element)


def from_bits(bits: str, dtype: DType) -> str:
    # A foreign bool may be any byte.
    special = {"float": "__uint_as_float({})", "double": "__longlong_as_double({})", "bool": "(u8)({}) != 0"}
    return special.get(c_type(dtype), f"({c_type(dtype)})({{}})").format(bits)


def c_literal(number: Any, dtype: DType) -> str:
    if dtype is bool_:
        return "true" if number else "false"
    if dtype.is_float:
        return from_bits(f"{int(number.view(f'u{dtype.size}')):#x}u{'ll' * (dtype.size == 8)}", dtype)
    if dtype.name == "int32" and number >= 0:
        return str(number)
    return (
        f"({c_type(dtype)}){int(number)}ll"
        if abs(int(number)) < 2**63
        else f"({c_type(dtype)}){int(number) % 2**64}ull"
    )


class Writer:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self.elements: dict[Value, list[str]] = {}
        self.location: Location | None = None  # of the Python that the next lines come from
        self.wide_sums = 0
        self._marked: tuple[str, int] | None = None
        self._names = 0
        self._computed: list[dict[tuple[str, str], str]] = [{}]
        self._words: dict[tuple[str, ...], str] = {}  # the word that some narrow elements were cut from

    def line(self, text: str) -> None:
        if (place := self.location) and (place.file, place.line) != self._marked and text not in ("{", "}"):
            self._marked = place.file, place.line
            self.lines.append(line_directive(place))
        self.lines.append("  " * len(self._computed) + text)

    @contextmanager
    def braces(self, header: str = "") -> Iterator[None]:
        self.line(f"{header} {{".lstrip())
        self._computed.append({})
        yield
        self._computed.pop()
        self.line("}")

    def name(self, prefix: str = "v") -> str:
        self._names += 1
        return f"{prefix}{self._names}"

    def declare(self, kind: str, initial: str = "") -> str:
        name = self.name()
        self.line(f"{kind} {name}{' = ' if initial else ''}{initial};")
        return name

    def define(self, kind: str, expression: str) -> str:
        """A name for a pure expression, which is computed once."""
        key = kind, expression
        known = next((scope[key] for scope in self._computed if key in scope), None)
        return known or self._computed[-1].setdefault(key, self.declare(kind, expression))

    def spread(self, value: Value, count: int) -> list[str]:
        elements = self.elements[value]
        return elements * count if len(elements) == 1 else elements

    def pack(self, elements: Sequence[str], dtype: DType) -> list[str]:
        """Elements as 32-bit words, or 64-bit ones for a 64-bit type."""
        per_word, words = max(4 // dtype.size, 1), []
        for start in range(0, len(elements), per_word):
            group = tuple(elements[start : start + per_word])
            parts = [to_bits(element, dtype) for element in group]
            joined = " | ".join(f"(u32){part} << {dtype.bits * i}" for i, part in enumerate(parts))
            words.append(
                self._words.get(group) or self.define(c_type(word_type(dtype)), joined if per_word > 1 else parts[0])
            )
        return words

    def unpack(self, words: Sequence[str], dtype: DType, count: int) -> list[str]:
        per_word, elements = min(max(4 // dtype.size, 1), count), []
        for word in words:
            group = [
                self.define(c_type(dtype), from_bits(f"{word} >> {dtype.bits * i}", dtype)) for i in range(per_word)
            ]
            if dtype is not bool_:
                self._words[tuple(group)] = word
            elements += group
        return elements

    def asm(
        self,
        text: str,
        outputs: Sequence[str] = (),
        inputs: Sequence[str] = (),
        when: str = "true",
        *,
        memory: bool = True,
    ) -> None:
        """One PTX instruction, under the predicate `when`."""
        if when == "false":
            return
        if when != "true":
            text = f"{{.reg .pred p; setp.ne.b32 p, %{len(outputs) + len(inputs)}, 0; @p {text}}}"
            inputs = [*inputs, f'"r"((int){when})']
        clobbers = ' : "memory"' if memory else ""
        self.line(f'asm volatile("{text}" : {", ".join(outputs)} : {", ".join(inputs)}{clobbers});')


def line_directive(place: Location) -> str:
    """NVRTC garbles a file name that is not ASCII, and warns of trigraphs; ptxas stops at a quote in one."""
    name = re.sub(r'[^ -~]|["\\]|\?(?=\?)', "_", place.file)
    return f'#line {place.line} "{name}"'


def word_type(dtype: DType) -> DType:
    return uint64 if dtype.size == 8 else uint32


def register_list(start: int, count: int) -> str:
    return "{" + ", ".join(f"%{start + i}" for i in range(count)) + "}"
