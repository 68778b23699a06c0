"""Random kernels that only move elements, of every type: through shared memory, shuffles, exchanges and stores.

Each step is also applied to the elements' positions, in NumPy, which says where each must end up.
For a long campaign: PYTHONPATH=src:tests python -m generated.elements FIRST_SEED STOP_SEED DEVICE ...
"""

import sys

import numpy as np
from generated.comparison import campaign, kernel_in, running_on
from generated.programs import Chooser

import tilewright as tw

SCALARS = sorted(name for name in tw.__all__ if isinstance(getattr(tw, name), tw.DType) and name != "tfloat32")
KINDS = [*SCALARS, "vector", "array", "tuple", "struct"]
ALGORITHMS = ("direct", "striped", "vectorize", "transpose", "warp_transpose", "warp_transpose_timesliced")


class Mover(Chooser):
    """`positions` says which element of the input is held in each place."""

    def element_type(self, kind):
        """The type, and a function that gives a random value of it."""
        if kind in SCALARS:
            return getattr(tw, kind), lambda: self.scalar(getattr(tw, kind))
        count = self.random.randint(1, 4)
        kinds = [name for name in SCALARS if kind != "vector" or (name[0] in "iuf" and name[-3:] != "128")]
        if kind in ("vector", "array"):
            part, make = self.element_type(self.pick(*kinds))
            return getattr(tw.types, kind)(part, count), lambda: [make() for _ in range(count)]
        parts, makers = zip(*(self.element_type(self.pick(*kinds, "vector")) for _ in range(count)), strict=True)
        fields = type("Record", (), {"__annotations__": {f"f{i}": part for i, part in enumerate(parts)}})
        dtype = tw.types.struct(fields) if kind == "struct" else tw.types.tuple(*parts)
        return dtype, lambda: tuple(make() for make in makers)

    def scalar(self, dtype):
        if dtype in (tw.bool, tw.char):
            return self.chance(0.5) if dtype == tw.bool else chr(self.random.randrange(1, 0xD800))
        if "int" in dtype.name:
            return int.from_bytes(self.random.randbytes(dtype.size), signed=dtype.name[0] == "i")
        return np.frombuffer(self.random.randbytes(dtype.size), dtype.numpy)[0].item()


class ThreadMover(Mover):
    def program(self):
        self.threads, self.items = count, items = self.pick(32, 64, 96), self.pick(1, 1, 2, 3, 4, 8)
        self.t, self.i = np.indices((count, items))
        algorithm = self.pick(*ALGORITHMS)
        self.positions = self.arranged(algorithm == "striped")
        lines = [
            f"b, s = tw.this_block(), tw.shared({count * items + 4}, x.dtype)",
            f"t, v = b.rank, tw.coop.load(b, x, {items}, algorithm='{algorithm}')",
            *(self.pick(self.share, self.share, self.shuffle, self.exchange, self.rotate) for _ in range(3)),
            self.store(),
        ]
        return f"@tw.thread_kernel(threads={count})", lines, (count * items,)

    def each(self, statement):
        return f"for i in range({self.items}): {statement}"

    def evaluate(self, index):
        return np.broadcast_to(eval(index, {"t": self.t, "i": self.i, "n": 1}), self.t.shape)

    def arranged(self, striped):
        return self.i * self.threads + self.t if striped else self.t * self.items + self.i

    def bijection(self):
        count, items = self.threads, self.items
        return self.pick(f"t * {items} + i", f"i * {count} + t", f"{count * items - 1} - t * {items} - i")

    def scattered(self, places):
        return self.positions.ravel()[np.argsort(places, axis=None)]

    def share(self, into="v[i]"):
        written, start = self.bijection(), self.pick(0, 0, 1, 2, 4)
        read = self.pick(self.bijection, self.bijection, f"({self.bijection()} + n) % {self.t.size}", "i", "t // 2")
        self.positions = self.scattered(self.evaluate(written))[self.evaluate(read)]
        steps = [self.each(f"s[{start} + {written}] = v[i]"), self.each(f"{into} = s[{start} + {read}]")]
        return "".join(f"{step}\nb.sync()\n" for step in steps)

    def shuffle(self):
        width, by = self.pick(4, 8, 32), self.pick(1, 2, 3)
        rank, group = self.t % width, f"tw.this_warp().group_by({width})"
        call, source = self.pick(
            (f"shuffle_xor(v[i], {by})", rank ^ by),
            (f"shuffle_up(v[i], {by})", rank - by),
            (f"shuffle_down(v[i], {by})", rank + by),
            (f"shuffle(v[i], t * 3 % {width})", self.t * 3 % width),
            ("broadcast(v[i], n)", 1),
        )
        source = np.where((source >= 0) & (source < width), self.t - rank + source, self.t)
        if self.chance(0.15):
            group, call, source = "b", f"broadcast(v[i], {by})", np.full_like(source, by)
        self.positions = self.positions[source, self.i]
        return self.each(f"v[i] = {group}.{call}")

    def exchange(self):
        striped = self.chance(0.5)
        self.positions = self.scattered(self.arranged(not striped))[self.arranged(striped)]
        return f"v = tw.coop.exchange(b, v, to='{'striped' if striped else 'blocked'}')"

    def rotate(self):
        """An index that is known only at run time, under a branch."""
        index = f"(i + t + n) % {self.items}"
        self.positions = np.where(self.t % 3, self.positions[self.t, self.evaluate(index)], self.positions)
        moves = [f"old = tw.local({self.items}, x.dtype)", self.each("old[i] = v[i]"), "if t % 3:"]
        return "\n".join([*moves, "    " + self.each(f"v[i] = old[{index}]")])

    def store(self):
        if self.chance(0.4):
            return self.share(into=f"y[t * {self.items} + i]")
        algorithm, index = self.pick(*ALGORITHMS, *[None] * 4), self.bijection()
        self.positions = self.scattered(self.arranged(algorithm == "striped") if algorithm else self.evaluate(index))
        return f"tw.coop.store(b, y, v, algorithm='{algorithm}')" if algorithm else self.each(f"y[{index}] = v[i]")


class TileMover(Mover):
    def program(self):
        shape = rows, columns = self.pick((2, 32), (8, 8), (16, 64), (32, 32), (64, 4))
        self.positions = np.arange(rows * columns).reshape(shape)
        steps = [
            "a = a.T.reshape(S)",
            "a = a.reshape((C, R)).T",
            "a = tw.concatenate((a[R // 2:], a[:R // 2]), axis=0)",
            "a = tw.concatenate((a[:, 1::2], a[:, ::2]), axis=1)",
            "a = tw.where(tw.arange(C) % 3 == n, tw.broadcast_to(a[1:2], S), a)",
            "a = tw.where(tw.arange(R)[:, None] > n, a, tw.broadcast_to(a[:, :1], S))",
        ]
        lines = [f"R, C = S = {shape}", *self.random.choices(steps, k=3)]
        exec("\n".join(lines), names := {"tw": np, "a": self.positions, "n": 1})
        self.positions = names["a"]
        return "@tw.kernel", ["a = x.load_like(y)", *lines, "y.store(a)"], shape


def move(seed, folder, *names):
    """Consecutive seeds take the types in turn, and one round in three has tile kernels."""
    mover, kind = (TileMover if seed // len(KINDS) % 3 == 2 else ThreadMover)(seed), KINDS[seed % len(KINDS)]
    (dtype, make), (decorator, lines, shape) = mover.element_type(kind), mover.program()
    body = "\n".join(lines).replace("\n", "\n    ")
    source = f"import tilewright as tw\n{decorator}\ndef kernel(y: tw.Out, x: tw.In, n: int):\n    {body}\n"
    values = [make() for _ in range(mover.positions.size)]
    for name in names:
        with running_on(name):
            device = "cuda" if name == "cuda" else "cpu"
            x, y = tw.tensor(values, dtype, device), tw.zeros(len(values), dtype, device)
            kernel_in(source, folder)(y.reshape(shape).partition(shape), x.reshape(shape), 1)
            given, found = (list(map(repr, tensor.tolist())) for tensor in (x, y))  # so that NaN equals NaN
        assert found == [given[i] for i in mover.positions.ravel()], f"{name} is wrong for {dtype} on\n{source}"
    return "moved"


if __name__ == "__main__":
    sys.exit(campaign(move, *sys.argv[1:]))
