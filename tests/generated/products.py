"""Random loops of products, with branches, slices, gathers and atomic additions in and around them.

For a long campaign: PYTHONPATH=src:tests python -m generated.products [split] FIRST_SEED STOP_SEED DEVICE ...
"""

import sys

from generated.comparison import campaign, compare
from generated.programs import Program, TileWriter

_FIRST_SUMS = (
    "tw.zeros(S), tw.zeros(S)",
    "tw.full(S, 2.0), tw.float32(x.load_like(y))",
    "tw.float32(y.load()), tw.zeros(S)",
)


class ProductWriter(TileWriter):
    def program(self, adds=False, skips=False, unusual=False, streams=False):
        usual = self.pick((16, 16), (32, 32), (64, 16), (64, 32), (64, 32), (64, 64), (128, 32))
        if unusual and self.chance(0.5):
            usual = self.pick((2, 32), (4, 16), (8, 32), (8, 64))
        self.piece = rows, columns = tuple(map(self.size, usual))
        self.unusual = unusual  # few rows, batches, and operands that threads convert or look up
        self.streams = streams  # the loops have no products at all
        self.inner = self.size(self.pick(16, 32, 32, 64))
        self.is_regular = self.chance(0.5)  # every operand can then be fetched ahead, so products can overlap
        opening = [
            f"(i, j), (R, C), S, K, u = y.index, {self.piece}, {self.piece}, {self.inner}, n",
            "a, acc, other = x.load_like(y), tw.zeros(S), tw.zeros(S)",
            "rows, columns = x.tiles((R, 1))[i, 0] * 17 + u % 5, tw.arange(K)[None, :]",
            *self.loop_head(),
        ]
        self.counters.append("p")
        if skips:
            opening += self.skipping_trip()
        elif self.is_regular and not streams and self.chance(0.25):
            opening.append(f"    {self.scaled_product()}")
        else:
            opening += [line for _ in range(self.pick(1, 1, 2)) for line in self.block(3)]
        if self.chance(0.4):  # a second loop, which may share the first one's ring
            opening += [f"for p in range({self.pick('1', '2', 'n % 3')}):", *self.block(3)]
        self.counters.pop()
        total = f"(acc + 3 * other).astype(tw.{self.pick('float32', 'float64')}).astype(tw.int32)"
        closing = f"y.store({self.pick('a', 'a', 'a + y.load()')} + {total})"
        shape = self.pick(rows, rows + 1), self.pick(columns, 2 * columns - 1)
        sums = self.pick("float32", "int32", "int64") if adds else ""
        body = self.with_additions([*opening, closing]) if sums else [*opening, closing]
        signature = f"def kernel(y: tw.Out, x: tw.In, w: tw.In, n: int{', z: tw.Atomic' if sums else ''}):"
        source = "\n".join(["import tilewright as tw", "@tw.kernel", signature, *(f"    {line}" for line in body), ""])
        return Program(source, shape, self.piece, sums)

    def skipping_trip(self):
        """All of its products are behind the same conditions."""
        self.is_regular, lines, indent = True, [], "    "
        for _ in range(self.pick(1, 1, 2)):
            lines.append(f"{indent}if {self.condition()}:")
            if self.chance(0.5):
                lines += [
                    f"{indent}    {self.pick('u += 1', 'a += p', 'other += 1', *['pass'] * 3)}",
                    f"{indent}    continue",
                ]
            else:
                indent += "    "
        if self.chance(0.4):  # as in attention, which is rotated
            scores = f"tw.minimum({self.operand('R', 'K')} @ {self.operand('K', 'K')}, 3).astype(tw.float16)"
            return [*lines, f"{indent}acc += {scores} @ {self.operand('K', 'C')}"]
        return lines + [indent + self.product() for _ in range(self.pick(1, 1, 2))]

    def with_additions(self, lines):
        """Adds a sum to `z` after some of the products, and at the end."""
        found = []
        for line in lines:
            found.append(line)
            if " @ " in line and self.chance(0.4):
                found.append(line.removesuffix(line.lstrip()) + self.addition())
        return [*found, self.addition()]

    def addition(self):
        view = self.pick(*["z"] * 9, *["z.T"] * 3, "z[:, :]", "z[1:]", "z[:, 4:]", "z[:9]")
        index = self.pick("i, j", "i, j", "0, j", "0, 0", "0, 0", "x[0, 0] // 4, 0")
        mask = self.pick(*["True"] * 8, "u < 3", "x[0, 0] > i", "acc > 0")
        return f"{view}.tiles(S).add(({index}), {self.pick('acc', 'acc', 'other')}.astype(z.dtype), mask={mask})"

    def loop_head(self):
        trips = self.pick(self.trips, "3", "7", "7", "w.tiles((K, K)).count[1]")
        if self.chance(0.15):
            return ["p, stop = -1, " + trips, "while p + 1 < stop:", "    p += 1"]
        return [f"for p in range({self.pick(trips, trips, trips, f'{trips}, 0, -1', f'1, {trips}, 2')}):"]

    def view(self):
        start, stop = (f"({self.scalar(1)} + u) % {limit}" for limit in (self.pick(9, 9, 9, 90), 60))
        if self.is_regular:
            return self.pick("w", "w", f"w[{start}:]", f"w[:, :{stop}]", "w[8:40, 8:40]")
        return self.pick(
            "w", "w", "w", f"w[{start}:]", f"w[:, {start}:]", f"w[:, {start} * 8:]", f"w[:{stop}]", f"w[:, :{stop}]",
            "w[8:40]", "w[::2]", f"w[:, {start} * 2:]", f"w[{start}:, 8:{stop}]", "w[::-1]",
        )  # fmt: skip

    def operand(self, rows, columns):
        step, fill = (
            self.pick("p * K", "p * K", "p * 8", "p", "0", "u % 3", "(p + 9 // (n % 4 + 1)) * 8"),
            self.pick(0, 0, 0, 0, 1),
        )
        if self.is_regular:
            step, fill = self.pick("p * K", "p * 8"), 0
        corner = (step, "j * 8") if rows == "K" else ("i * 8", step)
        picks = f"(tw.arange({rows}) * 5 + p + x[0, 0]) % {self.pick(*[72] * 9, 73)}"
        run = f"(tw.arange({columns}) + {self.pick('p * 8', 'p * 8', 'p * 2', 'u % 3 * 8')})"
        inside = f"({run} < {self.pick('w.shape[1]', 'w.shape[1]', '40', '36', '37', '88')})"
        if self.is_regular and self.chance(0.7):
            return f"{self.view()}.load(({corner[0]}, {corner[1]}), ({rows}, {columns}))"
        pages = f"x[0].gather(tw.arange({rows}) // 8 % 4)[:, None] * {self.pick(14, 14, 14, 17)}"
        halved = [
            f"w.load(({corner[0]}, {corner[1]}), ({rows} // 2, 2 * {columns})).reshape({rows}, {columns})",
            f"w.load((p, 8), ({rows} // 2, {columns}))[:, None].broadcast_to(({rows} // 2, 2, {columns}))"
            f".reshape({rows}, {columns})",
        ]
        return self.pick(
            f"w.gather((({picks})[:, None], {run}), mask={inside})",
            f"w.gather(({pages} + tw.arange({rows})[:, None] % 8, {run}), mask={inside} & ({picks} > 9)[:, None])",
            "w.gather((rows, columns + p * 8 % 16))" if (rows, columns) == ("R", "K") else
            f"(w.load(({corner[0]}, {corner[1]}), ({rows}, {columns})) * w.load((p, 8), (1, {columns})))",
            *halved * self.is_even(rows),
            *[f"{self.view()}.load(({corner[0]}, {corner[1]}), ({rows}, {columns}), fill={fill})"] * 5,
            *[f"{self.view()}.load(({corner[1]}, {corner[0]}), ({columns}, {rows})).T"] * 2,
            f"w.gather(({picks}, slice(0, {columns})))",
            f"w.gather((({picks})[:, None], tw.arange({columns}) + p), mask=tw.arange({columns}) < 9 + u % 50)",
            f"w.load(({corner[0]}, {corner[1]}), ({rows}, 2 * {columns}))[:, {self.pick(f'{columns}:', '::2')}]",
        )  # fmt: skip

    def is_even(self, size):
        return {"R": self.piece[0], "C": self.piece[1], "K": self.inner}.get(size, 2) % 2 == 0

    def product(self):
        if self.streams:
            tile = self.pick(self.operand("R", "C"), f"{self.operand('R', 'K')}.max(axis=1, keepdims=True)")
            return f"{self.pick('acc', 'acc', 'other')} {self.pick('+=', '-=')} {tile}"
        left, right = self.operand("R", "K"), self.operand("K", "C")
        if self.unusual and self.chance(0.7):
            return self.unusual_product(left, right)
        if self.chance(0.15):
            left = f"({left} if {self.condition()} else {self.operand('R', 'K')})"
        elif self.chance(0.2):
            left = f"tw.minimum({left} @ {self.operand('K', 'K')}, 3).astype(tw.float16)"
        return f"{self.pick('acc', 'acc', 'other')} {self.pick('+=', '+=', '+=', '-=', '=')} {left} @ {right}"

    def unusual_product(self, left, right):
        batches = f"{left}.reshape(2, R // 2, K) @ {self.operand('(2 * K)', 'C')}.reshape(2, K, C)"
        return self.pick(
            *[f"acc += ({batches}).reshape(S)", f"acc -= ({batches}).reshape(S)"] * self.is_even("R"),
            f"other += {left} @ ({right} * 2 - 1)",
            f"acc += {left} @ w[3].gather({right}.astype(tw.int32) + {self.pick(9, 9, 9, 1)})",
        )  # fmt: skip

    def scale(self):
        return self.pick(
            "w.load((p, 8), (1, C))", "w.load((8, p), (R, 1))", "x.load((0, p), (R, 1))", "x[0, p % 4]", "w[p % 72, i]",
            f"{self.view()}.load((p, 0), (1, C))", "x[0].gather((tw.arange(C) + p) % 4)", "(p - 2)",
        )  # fmt: skip

    def scaled_product(self):
        product = f"({self.operand('R', 'K')} @ {self.operand('K', 'C')})"
        scaled = f"{product} * tw.float32({self.scale()})"
        return self.pick(f"acc += {scaled}", f"acc += {scaled}", f"acc, other = tw.maximum(acc, {scaled}), acc")

    def independent_products(self):
        first, second = (f"{self.operand('R', 'K')} @ {self.operand('K', 'C')}" for _ in range(2))
        return f"acc += tw.minimum({first}, 3)\nother {self.pick('+=', '*=')} tw.sign({second} + {self.scale()})"

    def simple(self):
        if self.streams:
            return self.pick(*[self.product] * 3, lambda: f"acc += {self.scale()}", "u += 1", "columns += 8")
        return self.pick(
            self.product, self.product, self.product, self.scaled_product, self.independent_products,
            lambda: f"if {self.condition()}:\n    {self.product()}",
            lambda: f"if {self.condition()}:\n    {self.product()}\nelse:\n    {self.product()}",
            lambda: f"if {self.condition()}:\n    {self.pick(self.leave, 'acc, other = other, acc', 'acc *= -1')}",
            lambda: f"a += {self.operand('R', 'C')}.astype(tw.int32)",
            "u += 1", "columns += 8",
        )  # fmt: skip

    def condition(self):
        return self.pick("p % 2 == 0", "p == n", "p > i", "x[0, 0] > p", "u < 3", "acc.max() > 9")


class SplitWriter(ProductWriter):
    """Most of its loops only accumulate, and a hint splits those."""

    def condition(self):
        return self.pick("p % 2 == 0", "p == n", "p > i", "x[0, 0] > p", "u < 3")

    def leave(self):
        return "continue"

    def hinted(self, streams):
        program = self.program(streams=streams, unusual=not streams and self.chance(0.2))
        source = program.source.replace("tw.zeros(S), tw.zeros(S)", self.pick(*_FIRST_SUMS))
        return program._replace(source=f"{source}kernel = kernel.using(split={self.pick(2, 3, 3, 5)})\n")

    def simple(self):
        product = self.product().replace(" = ", " += ", 1)
        term = self.operand("R", "C")
        extreme = f"a = tw.{self.pick('maximum', 'minimum')}(a, {term}.astype(tw.int32))"
        return self.pick(*[product] * 5, f"acc += {self.scale()}", extreme, f"if {self.condition()}:\n    {product}")


def split(seed, folder, *names):
    return compare(seed, folder, *names, write=lambda seed: SplitWriter(seed).hinted(streams=seed % 3 == 0))


def multiply(seed, folder, *names):
    def write(seed):
        kinds = {"adds": seed % 4 == 0, "skips": seed % 8 == 6, "unusual": seed % 8 == 3, "streams": seed % 8 == 5}
        return ProductWriter(seed).program(**kinds)

    return compare(seed, folder, *names, write=write)


if __name__ == "__main__":
    sys.exit(campaign(split, *sys.argv[2:]) if sys.argv[1] == "split" else campaign(multiply, *sys.argv[1:]))
