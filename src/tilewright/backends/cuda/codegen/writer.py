"""Writes lines of CUDA C++. Every register is a variable of its own, so a value is a list of C expressions."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from tilewright.backends.cuda.codegen.c_types import c_type, from_bits, to_bits, word_type
from tilewright.dtypes import DType, bool_
from tilewright.errors import Location
from tilewright.ir.core import Value


class Writer:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self.elements: dict[Value, list[str]] = {}
        self.location: Location | None = None  # of the Python that the next lines come from
        self._last_directive: tuple[str, int] | None = None
        self._name_count = 0
        self._scopes: list[dict[tuple[str, str], str]] = [{}]  # the variables that `define` made in each open block
        self._source_words: dict[tuple[str, ...], str] = {}  # the word that each group of elements was unpacked from
        self._source_bytes: dict[str, tuple[str, range]] = {}  # and each narrow float's word, with its bytes there

    def line(self, text: str) -> None:
        place = self.location
        if place and (place.file, place.line) != self._last_directive and text not in ("{", "}"):
            self._last_directive = place.file, place.line
            self.lines.append(line_directive(place))
        self.lines.append("  " * len(self._scopes) + text)

    @contextmanager
    def braces(self, header: str = "") -> Iterator[None]:
        self.line(f"{header} {{".lstrip())
        self._scopes.append({})
        yield
        self._scopes.pop()
        self.line("}")

    def fresh_name(self, prefix: str = "v") -> str:
        self._name_count += 1
        return f"{prefix}{self._name_count}"

    def declare(self, ctype: str, initial: str = "") -> str:
        """Declare a new variable, and return its name."""
        name = self.fresh_name()
        self.line(f"{ctype} {name} = {initial};" if initial else f"{ctype} {name};")
        return name

    def define(self, ctype: str, expression: str) -> str:
        """Return a variable that holds a pure expression, reusing one that is in scope."""
        key = ctype, expression
        for scope in self._scopes:
            if key in scope:
                return scope[key]
        name = self._scopes[-1][key] = self.declare(ctype, expression)
        return name

    def scalar(self, value: Value) -> str:
        return self.elements[value][0]

    def broadcast(self, value: Value, count: int) -> list[str]:
        """Return the `count` elements of a value, repeating a scalar."""
        elements = self.elements[value]
        return elements * count if len(elements) == 1 else elements

    def pack(self, elements: Sequence[str], dtype: DType) -> list[str]:
        """Pack elements into 32-bit words, or into 64-bit ones for a 64-bit type."""
        word = word_type(dtype)
        per_word = word.size // dtype.size
        words = []
        for group in map(tuple, chunks(elements, per_word)):
            if group in self._source_words:
                words.append(self._source_words[group])
            elif per_word == 1:
                words.append(self.define(c_type(word), to_bits(group[0], dtype)))
            elif permutation := self._permutation(group):
                words.append(self.define("u32", permutation))
            else:
                shifted = (f"(u32){to_bits(element, dtype)} << {dtype.bits * i}" for i, element in enumerate(group))
                words.append(self.define(c_type(word), " | ".join(shifted)))
        return words

    def _permutation(self, group: Sequence[str]) -> str | None:
        """The one instruction that takes four bytes from two words, which ptxas does not find by itself."""
        sources = [self._source_bytes[element] for element in group if element in self._source_bytes]
        words = list(dict.fromkeys(word for word, _ in sources))
        places = [4 * words.index(word) + place for word, own in sources for place in own]
        if len(places) != 4 or len(words) > 2:
            return None
        selector = sum(place << 4 * i for i, place in enumerate(places))
        return f"__byte_perm({words[0]}, {words[-1]}, {selector:#06x})"

    def unpack(self, words: Sequence[str], dtype: DType, count: int) -> list[str]:
        """Split words into the `count` elements that they hold."""
        per_word = min(word_type(dtype).size // dtype.size, count)
        ctype = c_type(dtype)
        elements = []
        for word in words:
            group = [self.define(ctype, from_bits(f"{word} >> {dtype.bits * i}", dtype)) for i in range(per_word)]
            if dtype is not bool_:  # a bool was normalised, so its word no longer stands for it
                self._source_words[tuple(group)] = word
            if dtype.is_float and dtype.size < 4:
                for i, element in enumerate(group):
                    self._source_bytes[element] = word, range(i * dtype.size, (i + 1) * dtype.size)
            elements += group
        return elements

    def asm(
        self,
        text: str,
        outputs: Sequence[str] = (),
        inputs: Sequence[str] = (),
        *,
        when: str = "true",
        clobbers_memory: bool = True,
    ) -> None:
        """Write one PTX instruction, under the predicate `when`."""
        if when == "false":
            return
        if when != "true":
            text = f"{{.reg .pred p; setp.ne.b32 p, %{len(outputs) + len(inputs)}, 0; @p {text}}}"
            inputs = [*inputs, f'"r"((int){when})']
        clobbers = ' : "memory"' if clobbers_memory else ""
        self.line(f'asm volatile("{text}" : {", ".join(outputs)} : {", ".join(inputs)}{clobbers});')


def line_directive(place: Location) -> str:
    # NVRTC garbles a file name that is not ASCII, and warns of trigraphs; ptxas stops at a quote in one.
    name = re.sub(r'[^ -~]|["\\]|\?(?=\?)', "_", place.file)
    return f'#line {place.line} "{name}"'


def bind(constraint: str, expressions: Sequence[str]) -> list[str]:
    """Spell expressions as the operands of inline assembly, such as `"+f"(v1)`."""
    return [f'"{constraint}"({expression})' for expression in expressions]


def register_list(start: int, count: int) -> str:
    """Spell a PTX vector of consecutive operands, such as `{%2, %3}`."""
    return "{" + ", ".join(f"%{start + i}" for i in range(count)) + "}"


def chunks(items: Sequence[str], size: int) -> list[Sequence[str]]:
    return [items[start : start + size] for start in range(0, len(items), size)]
