"""Seeded random kernels of floats, which run in any float type and compute in at least float32.

Each has the form `kernel(outputs, inputs, t: In, n: int)`, where `t` is a vector of integers below 3. No index is out
of range. A condition reads only integers and unrounded elements, so it is the same in every type.
"""

import math
from typing import NamedTuple

from generated.programs import Chooser

TABLE = 64  # the length of `t`
_OPENING = """import math
import tilewright as tw
def ramp(shape, F):
    return tw.cos(tw.arange(math.prod(shape)).reshape(shape).astype(F))
@tw.kernel(differentiable=True)"""


class Case(NamedTuple):
    source: str
    outputs: dict  # each one's shape and piece
    inputs: dict  # each one's shape
    listing: dict  # the `rows` or `splits` of every output, if it has any
    n: int
    wrt: tuple
    is_cramped: bool  # whether to plan for a GPU that runs few blocks at once, so that a small grid is coarsened


def _indented(lines):
    return [f"    {line}" for line in lines]


def _tuple(items):
    return f"({''.join(f'{item}, ' for item in items)})"


def _with(shape, axis, size):
    return (*shape[:axis], size, *shape[axis + 1 :])


class CaseWriter(Chooser):
    cramping = 0.4

    def __init__(self, seed):
        super().__init__(seed)
        self.outputs, self.inputs, self.n = {}, {}, self.pick(0, 1, 2, 2, 3, 3)
        self.listing, self.is_aligned = {}, self.chance(0.4)
        self.oddness = self.pick(0.01, 0.03, 0.06, 0.2)

    def case(self):
        body = ["F = tw.float64 if y.dtype == tw.float64 else tw.float32", "g = y.index", *self.body()]
        parameters = [*(f"{x}: tw.Out" for x in self.outputs), *(f"{x}: tw.In" for x in (*self.inputs, "t")), "n: int"]
        source = "\n".join([_OPENING, f"def kernel({', '.join(parameters)}):", *_indented(body), ""])
        wrt = [x for x in self.inputs if self.chance(0.85)] or [*self.inputs]
        wrt += [x for x in self.outputs if self.chance(0.25)]
        return Case(source, self.outputs, self.inputs, self.listing, self.n, tuple(wrt), self.chance(self.cramping))

    def usually(self, usual, *odd):
        """An odd choice may well rule out an optimisation, so most kernels must make few of them."""
        return self.pick(*odd) if self.chance(self.oddness) else self.pick(usual)

    def ragged(self, count, size):
        """A length that has so many tiles. TMA needs a multiple of 8."""
        return count * size - self.pick(0, self.random.randrange(0, size, 8 if self.is_aligned and size > 8 else 1))

    def list_rows(self, kind):
        """Choose the rows of the outputs, which are all as long, or divide them into segments."""
        length = self.outputs["y"][0][0]
        if kind == "rows":
            self.listing["rows"] = [-1 if self.chance(0.15) else row for row in self.shuffled(range(length))]
        else:
            self.listing["splits"] = [0, *sorted(self.random.choices(range(length + 1), k=2)), length]

    def shuffled(self, items):
        return self.random.sample(list(items), len(items))


class MixedWriter(CaseWriter):
    """Any operations, loads, stores and control flow, on the tiles `a` and `b`."""

    depth = 2

    def choose_grid(self):
        return self.pick((1,), (3,), (7,), (2, 2), (3, 1), (1, 3), (5, 2), (2, 1, 2), (2, 3, 2))

    def body(self):
        self.grid, self.counters = self.choose_grid(), []
        self.piece = piece = tuple(self.pick(1, 2, 3, 4, 4, 8 if len(self.grid) < 3 else 2) for _ in self.grid)
        shape = tuple(map(self.ragged, self.grid, piece))
        self.outputs["y"] = shape, piece
        if self.chance(0.3):
            self.outputs["z"] = self.pick((shape, piece), (self.grid, (1,) * len(piece)))
        elif self.chance(0.25):
            self.list_rows(self.pick("rows", "splits"))
        like = tuple(self.pick(1, size) for size in shape)[self.random.randrange(len(shape)) :]
        self.sources = {name: [self.random.randint(3, 9) for _ in range(rank + 1)] for rank, name in enumerate("uvw")}
        self.inputs = {"x": shape, "s": like} | {name: tuple(sizes) for name, sizes in self.sources.items()}
        opening = ["a = x.load_like(y).astype(F)", f"b = a * s.load_like(y) + {self.load(piece)}"]
        return [*opening, *self.block(0), self.pick("y.store(a * b)", "y.store(y.load() + a - b)", self.store)]

    def block(self, depth):
        lines = []
        for _ in range(self.random.randint(1, 2 if depth else 2 * self.depth)):
            kind = self.pick(*[0] * 4, 1, 1, *[2, 3, 3] * (depth < self.depth))
            lines += [self.store() if kind else self.assignment()] if kind < 2 else self.control(kind == 3, depth + 1)
        return lines

    def assignment(self):
        name, value = self.pick("a", "b"), self.tile(self.piece, self.depth)
        forms = f"{name} += {value}", f"{name} = tw.sin({name} + {value})", f"{name} = {name} * tw.cos({value})"
        return self.pick(*forms, f"{name} -= {value}", f"a, b = b, tw.tanh(a + {value})")

    def control(self, is_loop, depth):
        if not is_loop:
            lines = [f"if {self.condition()}:", *_indented(self.block(depth))]
            if self.chance(0.35):
                return [*lines, f"    {self.pick('return', *['break', 'continue'] * 2 * bool(self.counters))}"]
            return [*lines, "else:", *_indented(self.block(depth))] if self.chance(0.5) else lines
        bound = self.integer
        bounds = self.pick(
            "2", "3", "n", f"{bound()} + 1", f"{bound()}, 4", f"{bound()}, -1, -1", "1, 6, 2", "0, 4, n + 1"
        )
        self.counters.append(counter := f"k{depth}")
        lines = self.block(depth)
        if self.chance(0.3):
            lines = [*lines, f"if {self.condition()}:", f"    {self.pick('break', 'continue')}", self.assignment()]
        self.counters.pop()
        return [f"for {counter} in range({bounds}):", *_indented(lines)]

    def integer(self):
        """A run-time one, from 0 to 2."""
        block = f"g[{self.random.randrange(len(self.grid))}]"
        index = self.pick(block, block, "n", *self.counters * 2)
        return self.pick(f"({index} % 3)", f"t[{index} % {TABLE}]", f"(({index} + {block}) % 3)")

    def condition(self):
        return self.pick(f"{self.integer()} {self.pick('<', '==', '!=')} 1", f"v[{self.integer()}, 1] > 0")

    def store(self):
        name = self.pick(*self.outputs)
        piece = self.outputs[name][1]
        part = tuple(self.random.randint(1, size) for size in piece)
        offset = _tuple(
            self.pick(0, 0, 1, -1, self.integer, *(f"{k} * {size}" for k in self.counters)) for size in part
        )
        view = self.pick(name, name, f"{name}[::2]", f"{name}[..., ::-1]", f"{name}[1:]")
        whole, value = (f"({self.tile(shape, 1)} * {self.variable(shape)})" for shape in (piece, part))
        return self.pick(
            f"{name}.store({whole})",
            f"{name}.store({whole}, mask={self.mask(piece)})",
            f"{view}.store({value}, offset={offset})",
            f"{view}.store({value}, offset={offset}, mask={self.mask(part)})",
            f"{name}[{_tuple(0 for _ in piece)}] = {value}.mean()",
        )

    def mask(self, shape):
        positions = f"tw.arange({math.prod(shape)}).reshape({shape})"
        return self.pick(f"({positions} % 3 != {self.integer()})", lambda: f"({self.plain_load(shape)} > 0)")

    def variable(self, shape):
        name = self.pick("a", "b")
        if shape == self.piece:
            return name
        if len(shape) == len(self.piece) and all(map(int.__le__, shape, self.piece)):
            return f"{name}[{', '.join(f':{size}' for size in shape)}]"
        return f"({name}.mean() * ramp({shape}, F))"

    def tile(self, shape, depth):
        if not depth or math.prod(shape) > 256:
            return self.variable(shape) if self.chance(0.35) else self.load(shape)
        forms = self.unary, self.binary, self.binary, self.rearranged, self.reduced, self.product
        return self.random.choice(forms)(shape, lambda shape: self.tile(shape, self.random.randrange(depth)))

    def unary(self, shape, tile):
        form = self.pick(
            *(f"tw.{name}({{0}})" for name in ("sin", "tanh", "sigmoid", "erf", "atan", "abs", "asinh")),
            *(f"tw.{name}(tw.sin({{0}}))" for name in ("exp", "exp2", "expm1", "cosh", "tan")),
            *(f"tw.{name}(2 + tw.cos({{0}}))" for name in ("log", "log1p", "sqrt", "rsqrt", "cbrt", "lgamma")),
            "(-{0})",
            "(tw.sin({0}) ** 3)",
            "tw.clip({0}, -0.7, 0.9)",
        )
        return form.format(tile(shape))

    def binary(self, shape, tile):
        smaller = tuple(self.pick(1, size, size) for size in shape)[self.pick(0, 0, len(shape) - 1) :]
        form = self.pick(
            *[
                "({0} * {1})",
                "({0} + {1})",
                "({0} - {1})",
                "({0} / (2 + tw.sin({1})))",
                "tw.hypot({0}, 2 + tw.sin({1}))",
            ],
            *["tw.maximum({0}, {1} + 0.1)", "tw.minimum({0}, {1} - 0.1)", "((2 + tw.sin({0})) ** tw.cos({1}))"],
            *["({0} * {1}.mean())", lambda: f"tw.where({self.mask(shape)}, {{0}}, {{1}})"],
        )
        operands = [tile(shape), tile(smaller)]
        return form.format(*(operands if "mean" in form else self.shuffled(operands)))

    def rearranged(self, shape, tile):
        axis, order = self.random.randrange(len(shape)), self.shuffled(range(len(shape)))
        size, start, step = shape[axis], self.pick(0, 1, shape[axis]), self.pick(1, 1, 2)
        longer, before = start + size * step + self.pick(0, 0, 1), ":, " * axis
        source = tuple(shape[order.index(i)] for i in range(len(shape)))
        places = f"t.gather(tw.arange({math.prod(shape)}).reshape({shape}) % {TABLE})"
        cut = self.random.randint(1, max(size - 1, 1))
        parts = [_with(shape, axis, each) for each in (cut, size - cut) if each]
        return self.pick(
            lambda: f"{tile(source)}.permute({order})",
            lambda: f"{tile(self.pick(shape[::-1], (math.prod(shape),)))}.reshape({shape})",
            lambda: f"{tile(_with(shape, axis, longer))}[{before}{start}:{start + size * step}:{step}]",
            lambda: f"{tile(shape)}[{before}::-1]",
            lambda: f"{tile(_with(shape, axis, 1))}.broadcast_to({shape})",
            lambda: f"tw.concatenate({_tuple(map(tile, parts))}, {axis})",
            lambda: f"tw.take_along_axis({tile(_with(shape, axis, 3))}, {places}, {axis})",
            lambda: f"{tile((3, *shape))}[{self.integer()}]",
        )

    def reduced(self, shape, tile):
        axis = self.random.randrange(len(shape))
        kind, size = self.pick("sum", "sum", "mean", "max", "min", "prod"), self.pick(2, 3, 4)
        return self.pick(
            lambda: f"{tile((*shape[:axis], size, *shape[axis:]))}.{kind}({axis})",
            lambda: f"({tile(shape)} - tw.sin({tile(shape)}).{kind}({axis}, keepdims=True))",
            lambda: f"tw.sort({tile(shape)}, {axis})",
            lambda: f"tw.scan(lambda p, q: p + q - p * q, tw.sigmoid({tile(shape)}), {axis})",
            lambda: f"tw.sin({tile(shape)}).{self.pick('cumsum', 'cumsum', 'cumprod')}({axis})",
        )

    def product(self, shape, tile):
        *batch, rows, columns = shape if len(shape) > 1 else (1, *shape)
        depth, own = self.pick(1, 2, 3, 4), self.pick(batch, [])
        return f"({tile((*batch, rows, depth))} @ {tile((*own, depth, columns))}).reshape({shape})"

    def load(self, shape):
        fill = self.pick("0", "0", "0.5", f"u[{self.integer()}]")
        forms = [lambda: self.plain_load(shape, fill)] * 3 + [lambda: self.gather(shape, fill)]
        if len(shape) == len(self.piece):
            near = _tuple(f"y.offset[{axis}] + {self.pick(0, 0, 0, 1, -1)}" for axis in range(len(shape)))
            within = _tuple(self.pick(0, 0, 1, -1, self.integer) for _ in shape)
            forms += [f"x.load({near}, {shape}, fill={fill})"]
            forms += [f"tw.sin({self.pick(*self.outputs)}.load({within}, {shape}, fill={fill}).astype(F))"]
        if shape == self.piece:
            forms += [f"x.load_like(y, fill={fill})", f"x.tiles({shape})[g]", "tw.sin(y.load().astype(F))"]
        return f"{self.pick(*forms)}.astype(F)"

    def view(self, rank):
        """Each of its axes has at least two elements, or else one that `None` made."""
        name = self.pick(*self.sources)
        own = len(self.sources[name])
        indexed = self.random.sample(range(own), max(own - rank, 0))
        slices = (":", ":", "1:", "::2", "::-1", ":2", f"{self.integer()} % 2:")
        subscripts = [self.integer() if axis in indexed else self.pick(*slices) for axis in range(own)]
        for _ in range(rank - own):
            subscripts.insert(self.random.randint(0, len(subscripts)), "None")
        view = f"{name}[{', '.join(subscripts)}]"
        return f"{view}.permute({self.shuffled(range(rank))})" if self.chance(0.4) else view

    def plain_load(self, shape, fill="0"):
        view = self.view(len(shape))
        if self.chance(0.3):
            tiles = f"{view}.tiles({shape}, fill={fill})"
            return f"{tiles}[{_tuple(f'{self.integer()} % {tiles}.count[{axis}]' for axis in range(len(shape)))}]"
        return f"{view}.load({_tuple(self.pick(0, 0, 0, -1, self.integer) for _ in shape)}, {shape}, fill={fill})"

    def gather(self, shape, fill):
        rank = self.pick(1, 2)
        view, positions = self.view(rank), f"tw.arange({math.prod(shape)}).reshape({shape})"
        places = (self.pick(f"{positions} + {self.integer()}", f"t.gather({positions} % {TABLE})") for _ in range(rank))
        index = _tuple(f"({place}) % {view}.shape[{axis}]" for axis, place in enumerate(places))
        return f"{view}.gather({index}, mask={self.pick('True', lambda: self.mask(shape))}, fill={fill})"


class CrowdWriter(MixedWriter):
    """More blocks than a GPU runs at once, which all read the same large tile of a weight."""

    depth, cramping = 1, 0

    def choose_grid(self):
        return self.pick((529,), (601,), (1061,), (267, 2), (3, 181), (23, 25), (2, 135, 2), (9, 7, 9))

    def body(self):
        *lines, last = super().body()
        self.inputs["weight"] = (self.ragged(1, 4096),)
        weighted = "a += tw.sin(weight.load((0,), (4096,)).astype(F) * a.mean()).sum() / 64"
        return [*lines[:2], weighted, *lines[2:], last]


class WindowWriter(CaseWriter):
    """Each block reads `x` only within a piece of its own, or would but for one mistake."""

    def body(self):
        self.grid = grid = self.pick((4,), (6,), (2, 2), (3, 3), (3, 2), (1, 3), (2, 2, 2), (2, 1, 3))
        self.outputs["y"] = _with(grid, 0, self.ragged(grid[0], 2)), _with((1,) * len(grid), 0, 2)
        if self.chance(0.1):
            self.list_rows(self.pick("rows", "splits"))
        self.along = self.shuffled([*range(len(grid)), *[None] * (len(grid) < 3 and self.chance(0.4))])
        if self.chance(self.oddness):  # a diagonal, or an axis that the blocks share
            self.along[0] = self.pick(None, *self.along)
        self.sizes = [self.pick(1, 2, 4, 4, 6) for _ in self.along]
        counts = [1 if axis is None else grid[axis] for axis in self.along]
        counts = [max(count + self.usually(0, 1, -1), 1) for count in counts]
        self.inputs = {"x": tuple(map(self.ragged, counts, self.sizes)), "w": (3,)}
        lines = ["total = F(0)"]
        self.mistake = self.pick(None, None, None, None, "late", "early", "sum", "overlap", "two loops")
        for _ in range(1 if self.mistake else self.pick(1, 2, 2, 3)):
            lines += self.access()
            if self.chance(0.15):
                lines += [f"if t[g[0]] == {self.pick(0, 1)}:", *_indented(self.access()), "else:"]
                lines += _indented(self.pick(self.access, ["pass"], ["return"]))
        return [*lines, "y.store(tw.sin(0.3 * total + ramp(y.shape, F) * w[1] + w.load((0,), (2,)).astype(F).sum()))"]

    def access(self):
        loops, subscripts, offsets, shape = [], [], [], []
        for axis, (along, size) in enumerate(zip(self.along, self.sizes, strict=True)):
            start, length = self.start(along, size), self.inputs["x"][axis]
            is_exact = start == f"g[{along}] * {size}" and length >= (self.grid[along] - 1) * size
            part = self.usually(size, 1) if along is None else self.pick(size, size, max(size // 2, 1), 1)
            inside = self.pick(0, size - part) + self.usually(0, 1, -1)
            if self.mistake and axis == 0:
                part, inside = self.mistaken(loops, size)
            elif part < size and self.chance(0.5):
                inside = self.loop(loops, size, part)
            subscript, offset = ":", f"{start} + {inside}"
            match self.usually(
                self.pick("whole", "whole", "head", "indexed"), "cut", "tail", "stepped", "reversed", "flipped"
            ):
                case "cut":
                    subscript, offset = f"{start}:" if is_exact else f"min({start}, {length}):", inside
                case "head":
                    subscript = f":{max(length - self.pick(1, size), 0)}"
                case "tail":
                    subscript, offset = "1:", f"{offset} - {self.pick(1, 1, 0)}"
                case "stepped" if size % 2 == 0:
                    subscript, offset = f"{min(self.pick(0, 1), length)}::2", self.start(along, size // 2)
                    part = self.pick(size // 2, size // 2, part)
                case "reversed":
                    subscript = "::-1"
                case "flipped":
                    subscript, offset = "::-1", f"x.shape[{axis}] - {part} - ({offset})"
                case "indexed" if size == 1 and along is not None and length >= self.grid[along] and shape:
                    subscripts.append(f"g[{along}]")
                    continue
            subscripts.append(subscript)
            offsets.append(offset)
            shape.append(part)
        order = self.pick(range(len(shape)), self.shuffled(range(len(shape))))
        shape, offsets = tuple(shape[axis] for axis in order), _tuple(offsets[axis] for axis in order)
        view = f"x[{', '.join(subscripts)}].permute({list(order)})"
        tile = f"{view}.load({offsets}, {shape}, fill={self.pick(0, 0, 1)}).astype(F)"
        term = f"(tw.sin({tile}) * ramp({shape}, F)).sum()"
        lines = [self.pick(f"total += {term}", f"total += {term}", f"total = tw.sin(total) + {term}")]
        for head in self.shuffled(loops):
            lines = [head, *_indented(lines)]
        return lines

    def mistaken(self, loops, size):
        """Give a tile's size and its offset within the piece, which it leaves or reaches a part of twice."""
        part = max(size // 2, 1)
        if self.mistake == "overlap":
            loops.append(f"for k0 in range({size - part + 1}):")
            return part, "k0"
        if self.mistake == "two loops":
            loops += ["for k0 in range(2):", f"for k1 in range({max(size - 1, 1)}):"]
            return 1, "k0 + k1"
        return part, {"late": size - part + 1, "early": -1, "sum": f"g[{len(self.grid) - 1}] * {size}"}[self.mistake]

    def start(self, along, size):
        if along is None:
            return "0"
        other, last = self.random.randrange(len(self.grid)), self.grid[along] - 1
        mistakes = f"g[{other}]", f"({last} - g[{along}])", f"(g[{along}] + g[{other}])", f"(g[{along}] // 2)"
        index = self.usually(f"g[{along}]", *mistakes, f"t[g[{along}]]", *[f"g[{along}]"] * 3)
        return f"{index} * {self.usually(size, size, size + 1, size - 1)}"

    def loop(self, loops, size, part):
        """Give the offset within the piece. The trips may overlap, or share a counter with another axis or loop."""
        k, count = f"k{len(loops)}", size // part
        bounds, offset = self.pick(
            (f"{count}", f"{k} * {part}"),
            (f"0, {size - part + 1}, {part}", k),
            (f"{count - 1}, -1, -1", f"{k} * {part}"),
            (f"min(n, {count})", f"{k} * {part}"),
            (f"{size - part + 1}", k),
            (f"{count}", f"{size - part} - {k} * {part}"),
            (f"{count + 1}", self.pick(f"{k} * {part}", f"{k} % {count} * {part}", "0")),
            ("2", self.pick(f"k0 * {part}", f"({k} + k0) * {part}")),
        )
        loops.append(f"for {k} in range({bounds}):")
        if self.chance(0.1):
            loops.append(f"for k{len(loops)} in range(2):")
        return offset


class ProductWriter(CaseWriter):
    """A loop of products. The axes are b for a batch, s for a part of K, i for rows, j for columns and k."""

    def body(self):
        self.sizes = {axis: self.usually(self.pick(16, 16, 32, 48, 64), 8, 24) for axis in "ijk"} | {"b": 1, "s": 1}
        self.counts = {axis: self.pick(1, 2, 2, 2, 3, 3) for axis in "ijk"} | {"b": self.pick(2, 3), "s": 2}
        self.lengths = {axis: self.ragged(self.counts[axis], size) for axis, size in self.sizes.items()}
        self.extra, self.made = self.pick("", "", "", "b", "b", "s"), []
        axes = self.pick(f"{self.extra}ij", f"{self.extra}ij", "".join(self.shuffled(f"{self.extra}ij")))
        self.outputs["y"] = tuple(self.lengths[axis] for axis in axes), tuple(self.sizes[axis] for axis in axes)
        shape = self.sizes["i"], self.sizes["j"]
        if self.chance(0.15):
            self.list_rows(self.pick("rows", "splits"))
        head = self.head()
        if "splits" in self.listing and axes[0] in "ij":
            self.offsets[axes[0]], self.numbers[axes[0]] = "y.offset[0]", None
        first = self.pick(*[f"tw.zeros({shape}, F)"] * 4, lambda: f"{self.operand('ij')}.astype(F)")
        lines = [f"{', '.join(axes)} = g", f"acc, other = {first}, tw.zeros({shape}, F)", head]
        trip = [f"left, right = {self.operand('ik')}, {self.operand('kj')}", self.accumulation("acc", "left @ right")]
        if self.chance(0.35):
            left, right = self.pick(lambda: self.operand("ik"), "left"), self.pick(lambda: self.operand("kj"), "right")
            trip.append(self.accumulation(self.pick("acc", "other"), f"{left} @ {right}"))
        if self.chance(self.oddness):
            trip.append("other += left.astype(F).sum(1, keepdims=True) * 0.1")
        if self.chance(self.oddness):
            trip = [
                f"if t[({self.pick('k', 'i', 'i + k')}) % {TABLE}] == 1:",
                f"    {self.pick('continue', 'break')}",
                *trip,
            ]
        result = self.pick(
            "acc + other",
            "tw.sin(acc * 0.1) + other",
            "acc * tw.sigmoid(other * 0.1)",
            "acc * 0.5 - other + acc.mean(1, keepdims=True)",
            lambda: f"tw.tanh(0.1 * (acc + other) + {self.vector('j')}[None, :])",
            lambda: f"(acc + other) * {self.operand('ij')}",
        )
        stored = f"({result}){'.T' * (axes.index('i') > axes.index('j'))}.reshape(y.shape)"
        store = self.pick(
            *[f"y.store({stored})"] * 4, f"y.store(y.load() + {stored})", f"y.store({stored}, mask=i >= j)"
        )
        return [*lines, *_indented(trip), store]

    def head(self):
        count, size = self.counts["k"], self.sizes["k"]
        self.offsets = {axis: f"{axis} * {self.sizes[axis]}" for axis in "ijk"}
        self.numbers = {axis: axis for axis in "ijk"}  # of the tiles, if they are sure to be in range
        if self.extra == "s":
            self.lengths["k"] += count * size
            if self.chance(0.5):
                self.offsets["k"], self.numbers["k"] = f"(s * {count} + k) * {size}", f"s * {count} + k"
            else:
                self.offsets["k"], self.numbers["k"] = f"k * {size}", None
                self.extra = "part"
            return f"for k in range({count}):"
        if self.chance(0.2):
            self.offsets["k"], self.numbers["k"] = "k", None
            return (
                f"for k in range(0, {self.pick(self.lengths['k'], f'n * {size} - 3')}, {size * self.pick(1, 1, 1, 2)}):"
            )
        some = f"min(n, {count})", max(count - 1, 1), f"min(t[1] + 1, {count})"
        rare = (
            self.pick("min(i + 1, {})", "min(j + 1, {})").format(count),
            f"1, {count}",
            f"{count - 1}, -1, -1",
            f"0, {count}, 2",
        )
        return f"for k in range({self.pick(*[count] * 6, *some, *some, *rare)}):"

    def accumulation(self, name, product):
        rare = f"-= {product}", f"+= 0.5 * ({product})", f"= {name} * 0.5 + {product}", f"+= tw.sin(0.1 * ({product}))"
        return f"{name} {self.usually(f'+= {product}', *rare, f'+= (k + 1) * ({product})')}"

    def tensor(self, shape):
        self.inputs[name := f"x{len(self.inputs)}"] = tuple(shape)
        return name

    def vector(self, axis):
        size = self.sizes[axis]
        return f"{self.tensor([self.lengths[axis]])}.load(({self.offsets[axis]},), ({size},), fill={self.pick(0, 1)})"

    def operand(self, axes):
        tile = self.loaded(axes)
        if self.chance(0.6):
            return tile
        positions = f"({self.offsets[axes[1]]} + tw.arange({self.sizes[axes[1]]}))[None, :]"
        odd = (
            f"({tile} * ({self.pick('i', 'j', axes[0], axes[1])} % 3 + 1))",
            f"({tile} * ramp({self.sizes[axes[0]], self.sizes[axes[1]]}, F).astype(y.dtype))",
            f"{tile}[::-1]",
            f"tw.where({positions} % 3 > 0, {tile}, 0)",
        )
        usual = self.pick(
            f"tw.tanh({tile})",
            f"tw.cos({tile})",
            f"({tile} * 0.5 + 1)",
            f"tw.sigmoid({tile}.astype(F)).astype(y.dtype)",
            f"({tile} * ({self.pick('n', 't[0]')} + 1))",
            lambda: f"({tile} * {self.vector(axes[0])}[:, None])",
            lambda: f"({tile} + {self.vector(axes[1])}[None, :])",
            lambda: f"({tile} * {self.loaded(axes)})",
        )
        return self.usually(usual, *odd)

    def loaded(self, axes):
        if self.chance(0.25):
            return f"{self.loaded(axes[::-1])}.T"
        if self.made and self.chance(self.oddness):  # a tensor that another operand reads too
            view, covers = self.pick(*self.made), False
        else:
            view, covers = self.view(axes)
            self.made.append(view)
        shape, fill = tuple(self.sizes[axis] for axis in axes), self.pick(0, 0, 0, 0, 1)
        if covers and all(self.numbers[axis] for axis in axes) and self.chance(0.7):
            return f"{view}.tiles({shape}, fill={fill})[{', '.join(self.numbers[axis] for axis in axes)}]"
        offsets = [self.offsets[axis] + self.usually("", "", " + 1", " - 16", " * 2") for axis in axes]
        if self.chance(0.15):
            return f"{view}[None].load({_tuple([0, *offsets])}, {(1, *shape)}, fill={fill}).reshape({shape})"
        return f"{view}.load({_tuple(offsets)}, {shape}, fill={fill})"

    def view(self, axes):
        """A matrix in a new tensor, and whether it has every tile that the grid and the loop reach."""
        parts, covers = [], True
        for axis in axes:
            change = self.pick(*[0] * 8, 8, 40, 136, -self.sizes[axis])
            length, covers = max(self.lengths[axis] + change, 0), covers and change >= 0
            forms = (length + 3, "3:"), (length + 20, f":{length}"), (2 * length, "::2"), (length, "::-1")
            if axis == "k" and self.extra == "part":
                parts.append((axis, length, f"min(s * {self.counts['k'] * self.sizes['k']}, {length}):"))
            else:
                parts.append((axis, *self.pick(*[(length, ":")] * 12, *forms)))
        choices = ["b", "b", "b", "b", "t[b]", "b // 2"] * 2 if self.extra == "b" else []
        choices += ["y.segment"] * 4 * ("splits" in self.listing)
        if chosen := self.usually(self.pick(*choices, *[""] * 6, "n % 3", "1"), "t[i]", "t[j]", "i", "j"):
            parts.insert(self.pick(0, 0, 1, 2), ("", self.counts["b"] if chosen == "b" else 3, chosen))
        parts = parts[::-1] if self.chance(0.25) else parts
        order, lengths, subscripts = zip(*parts, strict=True)
        return f"{self.tensor(lengths)}[{', '.join(subscripts)}]{'.T' * (''.join(order) != axes)}", covers


WRITERS = {"mixed": MixedWriter, "windows": WindowWriter, "products": ProductWriter, "crowds": CrowdWriter}
