"""Seeded random kernels, all of the form `kernel(y: Out, x: In, w: In, n: int)`.

`y` and `x` are int32 matrices of one shape, and `w` holds small whole numbers as float16, so every result is exact.
"""

import random
from typing import NamedTuple

ANY_SIZES = 1000  # the first seed whose tiles need not be powers of two


class Program(NamedTuple):
    source: str
    shape: tuple[int, int]
    piece: tuple[int, int]
    sums: str = ""  # the type of a last parameter `z: Atomic`, about as large as `y`, if there is one


class Chooser:
    def __init__(self, seed):
        self.random, self.has_any_sizes = random.Random(seed), seed >= ANY_SIZES

    def pick(self, *choices):
        """A choice may be a function, which is then called."""
        chosen = self.random.choice(choices)
        return chosen() if callable(chosen) else chosen

    def size(self, usual):
        """Any integer near the usual one, often a multiple of 8."""
        if not self.has_any_sizes:
            return usual
        size = self.random.randint(usual // 2 + 1, usual + usual // 2)
        return size // 8 * 8 if size > 8 and self.chance(0.5) else size

    def chance(self, p):
        return self.random.random() < p


class Writer(Chooser):
    """Control flow. A subclass has `simple`, `condition` and `trips`."""

    def __init__(self, seed):
        super().__init__(seed)
        self.counters = []

    def block(self, depth):
        lines = []
        for _ in range(self.random.randint(1, 3 if depth else 7)):
            kind = self.pick(*["simple"] * (5 + 3 * depth), *["branch", "loop"] * (depth < 3))
            lines += self.simple().split("\n") if kind == "simple" else getattr(self, kind)(depth + 1)
        return [f"    {line}" for line in lines]

    def branch(self, depth):
        lines = [f"if {self.condition()}:", *self.block(depth)]
        if self.chance(0.3 if self.counters else 0.07):
            lines.append("    " + self.leave())
        return lines + (["else:", *self.block(depth)] if self.chance(0.3) else [])

    def leave(self):
        return self.pick("return", *["break", "continue"] * 2 * bool(self.counters))

    def loop(self, depth):
        counter = f"k{depth}"
        if self.chance(0.75):
            head = [
                f"for {counter} in range({self.pick(self.trips, self.trips, '3', lambda: f'{self.trips()}, -1, -2')}):"
            ]
        else:
            head = [f"{counter} = 0", f"while {counter} < {self.trips()}:", f"    {counter} += 1"]
        self.counters.append(counter)
        body = self.block(depth)
        self.counters.pop()
        return head + body

    def finish(self, decorator, opening, closing):
        head = ["import tilewright as tw", decorator, "def kernel(y: tw.Out, x: tw.In, w: tw.In, n: int):"]
        return "\n".join([*head, *(f"    {line}" for line in opening), *self.block(0), f"    {closing}", ""])


class TileWriter(Writer):
    def program(self):
        self.piece = rows, columns = self.pick((1, 64), (4, 8), (2, 256), (8, 1), (16, 16), (32, 32), (64, 16))
        if self.chance(0.06):
            self.piece = rows, columns = self.pick((64, 64), (128, 32))
        self.piece = rows, columns = self.size(rows), self.size(columns)
        if self.has_any_sizes and self.chance(0.2):  # long enough to be staged, if they are misaligned
            self.piece = rows, columns = self.size(self.pick(1, 4)), self.size(512)
        shape = [self.pick(n, 2 * n, n + 1, 2 * n - 1, n // 2 + 1) for n in self.piece]
        opening = [
            f"(i, j), (R, C), S, u = y.index, {self.piece}, {self.piece}, n",
            "grid = tw.arange(R * C, dtype=tw.int32).reshape(S)",
            "a, b = x.load_like(y), grid",
        ]
        source = self.finish("@tw.kernel", opening, "y.store(y.load() + a * 3 + b + tw.int32(u))")
        return Program(source, tuple(shape), (rows, columns))

    def scalar(self, depth=0):
        if depth > 1 or self.chance(0.55):
            return self.pick("i", "j", "n", "u", "0", "1", "2", "tw.int64(x[0, 0])", *self.counters * 2)
        left, right = self.scalar(depth + 1), self.scalar(depth + 1)
        return self.pick(
            f"({left} {self.pick('+', '-', '*', '^', '&')} {right})",
            f"({left} {self.pick('//', '%', '*')} {self.pick(2, 3, 8, -2)})",
            f"{self.pick('min', 'max')}({left}, {right})",
            f"(({left} + u) * {self.pick(2**30, 2**32, 2**62)})",
            f"tw.int64(tw.int8(u * 100 + {left}))",
            f"tw.int64(tw.{self.pick('int8', 'uint8')}({left} % 4) {self.pick('* 100', '+ 126', '- 1')})",
        )

    def index(self, length):
        """Now and then a wrong one."""
        if self.chance(0.85):
            return f"({self.scalar()} + u) % {length}"
        near = self.pick("i", "n", *self.counters * 3)
        return self.pick(
            self.scalar,
            f"({length} - {near})",
            f"min({self.scalar()} % 99, {length} - {self.pick(0, 1)})",
            f"({near} if {near} {self.pick('<', '<=')} {length} else 0)",
            f"({near} * 2**{self.pick(31, 32, 63)} // 2**{self.pick(31, 62)})".replace("2**63", "2**62 * 2"),
        )

    def corner(self):
        return f"({self.scalar()}, {self.scalar()} * {self.pick(1, 4, 8)})"

    def load(self):
        view = self.pick(
            "x", "x", "x.T", "x[::2]", "x[::-1, ::-1]", "y", "y[::-1]", "y.T",
            lambda: f"x[{self.index('x.shape[0]')}:]", lambda: f"x[:, :{self.index('x.shape[1]')}]",
        )  # fmt: skip
        beyond = self.pick(0, 0, 0, 1)
        return self.pick(
            f"{view}.load({self.corner()}, S, fill={self.pick(0, 7)})",
            f"x.tiles(S)[{self.index('x.tiles(S).count[0]')}, {self.pick('j', '0')}]",
            f"(x[{self.index('x.shape[0]')}].load({self.scalar()}, C) + grid)",
            f"x.gather((a % x.shape[0], b % (x.shape[1] + {beyond})), mask={self.pick('True', 'a > 1')})",
            "y.load()",
            *[f"w.load({self.corner()}, S, fill=1).astype(tw.int32)"] if self.has_any_sizes else [],
        )

    def product(self, depth):
        inner = self.size(self.pick(16, 32, 64))
        left, right = self.pick(
            (f"w.load({self.corner()}, (R, {inner}))", f"w.load({self.corner()}, ({inner}, C))"),
            (f"w.load({self.corner()}, ({inner}, R)).T", f"w.load({self.corner()}, (C, {inner})).T"),
            (f"({self.tile(depth)} % 3).astype(tw.float16)", f"w.load({self.corner()}, (C, C))"),
        )
        return f"({left} @ {right}).astype(tw.int32)"

    def tile(self, depth=0):
        if depth > 1 or self.chance(0.3):
            return self.pick("a", "b", "grid", self.load)
        one, axis = self.tile(depth + 1), self.pick(0, 1)
        return self.pick(
            lambda: f"({one} {self.pick('+', '-', '*', '^', '|', '//', '%')} {self.tile(depth + 1)})",
            lambda: f"tw.where({one} {self.pick('<', '==')} tw.int32({self.scalar()} + u), {self.tile(depth + 1)}, b)",
            f"({one}.{self.pick('sum', 'max', 'min', 'argmax')}(axis={axis}, keepdims=True) + a).astype(tw.int32)",
            f"{one}.cumsum(axis={axis}).astype(tw.int32)",
            f"{one}.T.reshape(S)",
            f"({one}.astype(tw.{self.pick('int8', 'uint8', 'int16', 'int64')}) * 101 >> 1).astype(tw.int32)",
            lambda: self.product(depth + 1) if self.piece[1] <= 64 else one,
        )

    def pipeline(self):
        """A loop that accumulates products, or that feeds one product into another."""
        inner, trips = self.size(self.pick(16, 32)), self.pick(self.trips, "3")
        left = f"w.load((i * R, {self.pick('p', 'p', '0')} * {inner}), (R, {inner}))"
        right = self.pick(f"w.load((p * {inner}, j * C), ({inner}, C))", f"w.tiles((C, {inner}))[0, p].T")
        if self.chance(0.4):
            left = f"tw.minimum({left} @ w.load((0, p * 8), ({inner}, {inner})), 3).astype(tw.float16)"
        return f"acc = tw.zeros(S)\nfor p in range({trips}):\n    acc += {left} @ {right}\nb += acc.astype(tw.int32)"

    def simple(self):
        if min(self.piece) >= 16 and self.chance(0.15):
            return self.pipeline()
        return self.pick(
            lambda: f"{self.pick('a', 'b')} {self.pick('=', '+=')} {self.tile()}",
            lambda: f"a += {self.tile()}",
            "a, b = b, a",
            lambda: f"u = {self.pick(lambda: f'u + {self.scalar()}', lambda: f'tw.int64({self.tile(1)}.sum()) % 4')}",
            lambda: f"y.store({self.tile()}{self.pick('', ', mask=a > b', f', offset={self.corner()}')})",
            lambda: f"y[{self.index('y.extent[0]')}, {self.index('y.extent[1]')}] = tw.int32(u)",
        )

    def condition(self):
        return self.pick(
            lambda: f"{self.scalar()} {self.pick('<', '==', '!=', '>=')} {self.scalar()}",
            lambda: f"{self.scalar()} < 2 {self.pick('and', 'or')} x[{self.index('x.shape[0]')}, 0] > 1",
            "(a > b).any()",
        )

    def trips(self):
        return f"({self.scalar()} + u) % 4"


class ThreadWriter(Writer):
    def program(self):
        self.threads = count = self.pick(8, 32, 40, 64)
        opening = [
            f"b, g = tw.this_block(), tw.this_warp().group_by({self.pick(4, 8 if count % 32 else 32)})",
            "t, v, s, a, u = b.rank, b.rank, tw.shared(256, tw.int64), 0, 0",
            "own, mine = x[y.index[0]], tw.local(4, tw.int64)",
            "counts = tw.shared(8, tw.types.atomic(tw.int64, 'block'))",
        ]
        closing = "y[0, t] = a + mine[t % 4]"
        closing = self.pick(closing, closing, f"b.sync(); {closing} + counts.load(t % 8)")
        return Program(self.finish(f"@tw.thread_kernel(threads={count})", opening, closing), (2, 64), (1, 64))

    def uniform(self):
        return self.pick("tw.int64(own[0])", "tw.int64(own[1])", "n", "u", "0", "1", "3", *self.counters)

    def varying(self, depth=0):
        if depth > 1 or self.chance(0.3):
            loaded = f"tw.int64(own[t // {self.pick(1, 4, 32)}])"
            return self.pick("t", "t", "t", "v", self.uniform, loaded, loaded, "g.index", "g.rank")
        if self.chance(0.35):
            return f"({self.varying(depth + 1)} {self.pick('+', '-')} {self.varying(depth + 1)})"
        right = self.pick(1, 2, 3, 4, 7, 8, 31, 32, self.threads, "u")
        return f"({self.varying(depth + 1)} {self.pick('*', '^', '%', '//', '&', '|')} {right})"

    def index(self):
        count = self.threads
        return "t" if self.chance(0.55) else self.pick(
            f"t ^ {self.pick(1, 2, 4)}", f"{count - 1} - t", f"(t + {self.uniform()}) % {count}", "v % 256", "0",
            f"t + {count} * ({self.uniform()} % 2)", f"2 * t + {self.varying(1)} % 2", f"{self.varying()} % 256",
            f"t + {self.uniform()} * 70", f"tw.uint8(t * {self.pick(2, 8)} + {self.uniform()})", "t // 2",
            f"t + {self.uniform()}", f"t + {self.pick('1', 'g.index', 'own[g.index]')}",
        )  # fmt: skip

    def handover(self):
        barrier = self.pick("b.sync()", "b.sync()", "g.sync()", f"if {self.uniform()} > 1: b.sync()")
        return f"s[t] = v\n{barrier}\na += s[{self.pick(self.index, f'{self.threads - 1} - t')}]\nb.sync()"

    def cooperation(self):
        group, algorithm = self.pick("b", "g"), self.pick("direct", "striped", "vectorize", "transpose")
        options = f"offset={self.uniform()}, valid={self.uniform()} * 9, algorithm='{algorithm}'"
        return self.pick(
            f"a += tw.coop.{self.pick('reduce', 'scan')}({group}, v, '{self.pick('sum', 'max')}')",
            f"a += tw.coop.load({group}, own, 2, {options}{self.pick('', *[', default=5'] * 4)})[1]",
            f"a += tw.coop.exchange({group}, mine)[{self.pick(0, 3)}]",
            f"a += {group}.broadcast(v, {self.uniform()})",
        )

    def simple(self):
        if self.chance(0.25):
            return self.pick(
                self.cooperation, f"mine[{self.varying(1)} % {self.pick(4, 4, 4, 5)}] += v",
                f"counts.add({self.varying(1)} % {self.pick(8, 8, 8, 9)}, v)", f"y[0, {self.index()} % 64] += 1",
                f"a += own[{self.pick('t + 1', 't - u', 'tw.int8(t * 4) // 4', self.uniform)}]",
                self.handover, self.handover,
                f"b.sync()\ns[t + own[{self.pick('t', 'g.index', '0', '1')}]] = v\nb.sync()",
                f"e = tw.int64(own[t]) - {self.pick(0, 1)}\nif 0 <= e {self.pick('<', '<=')} 4: a += mine[e]",
            )  # fmt: skip
        return self.pick(
            f"s[{self.index()}] = {self.varying()} + 1", f"a += s[{self.index()}]", "b.sync()", "g.sync()", "a += v",
            self.pick(f"v = {self.varying()}", f"v += {self.threads}", "v = g.shuffle_xor(v, 1)", "b.sync()"),
            self.pick("u = 1 - u", "u = s[0] % 4", "u = g.broadcast(v, 0) % 4", f"u = {self.varying()} % 4"),
        )  # fmt: skip

    def condition(self):
        return self.pick(
            *[f"{self.uniform()} {self.pick('<', '==', '>', '!=')} {self.uniform()}"] * 3,
            self.pick("t == 0", "t < 32", "t < 4", "g.index % 2", "g.any(v > 3)", "b.any(v == 3)"),
            lambda: f"({self.condition()}) {self.pick('and', 'or')} ({self.condition()})",
            f"{self.varying()} {self.pick('<', '==', '>')} {self.varying(1)}",
        )

    def trips(self):
        return self.pick(f"min({self.uniform()}, 4)", f"min({self.uniform()}, 4)", "own[t] % 3", "own[g.index] % 3")


def generate(seed):
    return (TileWriter if seed % 2 else ThreadWriter)(seed).program()
