"""Seeded thread kernels whose indices and guards depend on run-time integers: `kernel(y: Out, x: In, n: int, k: int)`.

Each is a few patterns that are free of races, of which about half have a slip. They are also plain Python.
"""

from generated.programs import Chooser

LENGTH = 256  # of the shared array and of a piece
WIDTH = 16  # of the shared matrix
MORE_PATTERNS = 2000  # the first seed with them


class GuardedWriter(Chooser):
    def __init__(self, seed):
        super().__init__(seed)
        self.has_more_patterns = seed >= MORE_PATTERNS

    def program(self):
        self.threads = self.pick(4, 8, 8, 8, 12, 40)
        self.counters = []
        lines = [
            "b, g = tw.this_block(), tw.this_warp().group_by(4)",
            f"t, a, s, m = b.rank, 0, tw.shared({LENGTH}, tw.int64), tw.shared(({WIDTH}, {WIDTH}), tw.int64)",
            *self.pattern(),
        ]
        if self.chance(0.25):
            lines += [self.slip("b.sync()", "g.sync()", "pass", f"if {self.uniform()} > 1: b.sync()"), *self.pattern()]
        lines += ["b.sync()", "y[t] = a + s[t] + m[t % 4, t // 4]"]
        head = ["import tilewright as tw", f"@tw.thread_kernel(threads={self.threads})"]
        return "\n".join([*head, "def kernel(y: tw.Out, x: tw.In, n: int, k: int):", *indented(lines), ""])

    def slip(self, right, *wrong):
        return self.pick(*wrong) if self.chance(0.2) else right

    def uniform(self):
        if self.chance(0.05):
            return self.pick("tw.int64(x[0])", "tw.int64(x[g.index])", "tw.int64(tw.int8(n * 50))", "min(n, k)")
        return self.pick(
            "n", "n", "k", "k", "x.shape[0]", "(n - k)", "(k + 1)", "(y.extent[0] % 7)", *self.counters * 4
        )

    def trips(self, bound):
        """No launch may take long, whatever its integers."""
        return f"min({bound}, {self.pick(40, 70)})"

    def pattern(self):
        kinds = [self.pivot, self.halves, self.runs, self.flattened, self.split, self.rounded, self.extremes]
        kinds += [self.doubling, self.views, self.anything, self.choices, self.counting, self.leaving, self.wrapping]
        kinds += [self.sweep, self.sweep] * (not self.counters)
        kinds += [self.merging, self.pitched] * self.has_more_patterns
        self.memory = self.pick("s", "s", "y")
        return self.pick(*kinds)

    def pivot(self):
        u, s = self.uniform(), self.memory
        beyond = self.slip(self.pick(f"t > {u}", f"t < {u}", f"t != {u}", f"not t <= {u}"), f"t >= {u}", f"t <= {u}")
        if self.chance(0.3):
            other = self.pick(f"t < {self.uniform()}", "t % 2 == 0", f"t == {self.uniform()}")
            beyond = self.slip(
                self.pick(f"{beyond} and {other}", f"not (t == {u} or {other})", f"t > {u} or (t < {u} and {other})"),
                f"{beyond} or {other}", f"not (t == {u} and {other})",
            )  # fmt: skip
        return [f"if {beyond}:", f"    {s}[t] += {s}[{self.slip(u, f'{u} + 1', f'{u} - 1', self.uniform)}]"]

    def halves(self):
        u, s = self.uniform(), self.memory
        other = self.pick(f"t + {u}", f"2 * {u} - {self.slip(1, 0, 2, 3)} - t")
        return [f"if t {self.slip('<', '<=', '!=')} {u}:", f"    {s}[t] += {s}[{other}]"]

    def runs(self):
        u, s = self.uniform(), self.memory
        pitch, owner = self.slip(self.pick(u, u, f"({u} + 1)"), f"({u} - 1)", self.uniform), self.slip("t", "(t // 2)")
        stop = self.trips(self.slip(u, f"{u} + 1"))
        return self.pick(
            [f"for j in range({self.slip(0, -1)}, {stop}):", f"    {s}[{owner} * {pitch} + j] = 1"],
            [f"for j in range(max({stop}, -5) - 1, {self.slip(-1, -2)}, -1):", f"    {s}[{owner} * {pitch} + j] += 1"],
            [f"if t < {u}:", f"    for j in range({self.trips(self.uniform())}):", f"        {s}[j * {pitch} + t] = 1"],
            [f"if {u} {self.slip('!=', '<=', '>=')} 0:", f"    {s}[{self.pick(0, 100)} + t * {u}] = 1"],
            [f"if t < 2 and {u} < 0:", f"    {s}[100 + t * {u}] = 1", f"a += {s}[{self.slip(101, 98, 97)}]"],
        )

    def flattened(self):
        u, s, step = self.uniform(), self.memory, self.slip(self.threads, self.threads // 2, "n")
        v = self.slip(u, f"({u} + 1)", self.uniform)
        target = self.pick(
            f"m[e // {u}, e % {v}]", f"m[e % {u}, e // {v}]", f"m[e // {u}, e - e // {u} * {v}]",
            f"{s}[e // {u} * ({u} + {self.slip(1, -1)}) + e % {v}]", f"m[8 + e // {u}, 8 + e % {v}]",
        )  # fmt: skip
        stop = self.trips(self.pick(f"{u} * {u}", f"{u} * {self.uniform()}", self.uniform))
        if step == "n":  # which may be negative
            stop = f"max({stop}, -70)"
        return [f"for e in range(t, {stop}, {step}):", f"    {target} += 1"]

    def split(self):
        """Rows above a line are written, from those below it."""
        u, v = self.uniform(), self.uniform()
        return [
            f"for e in range(t, {self.trips(f'{v} * {v}')}, {self.threads}):",
            f"    if e // {v} {self.slip('>', '>=')} {u}:",
            f"        {self.memory}[e] += {self.memory}[{u} * {v} + e % {v} + {self.slip(0, 1)}]",
        ]

    def rounded(self):
        u, s, c = self.uniform(), self.memory, self.pick(2, 3, 4, -2)
        i = f"(t {self.pick('+', '-')} {u})"
        return self.pick(
            [f"{s}[64 + {i} {self.slip('+', '-')} ({i} >> {self.pick(1, 2)})] = 1"],
            [f"if {i} % {c} {self.slip('==', '!=')} 0:", f"    {s}[64 + {i} // {c}] = 1"],
            [f"m[8 + {i} // {c}, 4 + {i} % {self.slip(c, 2)}] = 1"],
            [f"if t < {u} + {self.slip(0, 1)}:", f"    {s}[(t + k) % {u}] = 1"],
            [f"if t == 0: {s}[{self.slip(3, 1, 0)} + 8] = 1", f"a += {s}[8 + {i} % {self.pick(2, 3, f'min({u}, 3)')}]"],
            [f"if t == 0: {s}[{self.slip(9, 7, 6)}] = 1", f"if {u} < 0: a += {s}[8 + t % {u}]"],
            [f"if t < 2: {s}[8 + t * {self.slip(70, 1)} + t // {u}] = 1"],
        )

    def extremes(self):
        u, s = self.uniform(), self.memory
        limit = self.slip(f"min(t, {u})", f"max(t, {u})", f"min(t + 1, {u})", f"min(t, {u} + 1)")
        return [f"if t > {u}:", f"    {s}[t] = 1", f"a += {s}[{limit}]"]

    def choices(self):
        u, s = self.uniform(), self.memory
        below, joined = self.slip("<", "<="), self.slip("and", "or")
        return self.pick(
            [f"{s}[t if t {below} {u} else t + 1] += {s}[{u}]"],
            ["i = t + 1", f"if t {below} {u}: i = t", f"{s}[i] += {s}[{u}]"],
            ["i = t", f"if t {self.slip('>', '<')} {u}: i = t + 2", f"{s}[i] = 1"],
            [f"if t {below} {u} {joined} x[t % 2] > 1: {s}[t] += {s}[{u}]"],
            [f"if not (t {self.slip('>=', '>')} {u} {self.slip('or', 'and')} x[t % 2] > 3): {s}[t] += {s}[{u}]"],
        )

    def counting(self):
        """Loops that carry their indices."""
        u, s = self.uniform(), self.memory
        step = self.slip("1", "-1", "2", "j", "1 + j // 2")
        return self.pick(
            [f"p = t * {u}", f"for j in range({self.trips(u)}):", f"    {s}[p] = 1", f"    p += {step}"],
            ["j = 0", f"while -9 < j < {self.trips(u)}:", f"    {s}[t * {u} + j] = 1", f"    j += {self.slip(1, -1)}"],
            [f"i = {u} + {self.slip(1, 0)} + t", "while -50 < i < 90:", f"    {s}[i] += {s}[{u}]",
             f"    i += {self.slip(self.threads, -self.threads, self.threads - 1)}"],
            [f"if t < {u}:", "    p = t", f"    for j in range({self.trips(self.uniform())}):", f"        {s}[p] = 1",
             f"        p += {self.slip(u, f'{u} - 1', f'{u} - j')}"],
            [f"p, d = t, {self.threads}", f"for j in range({self.trips(u)}):", f"    {s}[p] = 1",
             f"    p, d = p + d, {self.pick(2 * self.threads, 1)}"],
            ["p = 0", f"for j in range(t, {self.trips(u)}): p += 1", f"{s}[t {self.slip('-', '+')} p + 80] = 1"],
        )  # fmt: skip

    def leaving(self):
        """Threads leave a loop in different trips, and go on to use how far they got."""
        u, s = self.uniform(), self.memory
        head = self.pick(f"for j in range({self.trips(u)}):", f"while p < {self.trips(u)}:")
        ends = self.pick("p >= t", "p + t >= 3", f"p == {self.uniform()}", "x[p % 2] > t")
        after = self.pick(f"{s}[t + p] = 1", f"{s}[80 + t - p] = 1", f"if p < {u}: {s}[t * {u} + p] = 1", "m[t, p] = 1")
        return ["p = 0", head, f"    if {ends}: break", "    p += 1", after]

    def wrapping(self):
        u, s, own = self.uniform(), self.memory, self.pick("t", 0)
        return self.pick(
            [f"if {u} > 0: {s}[128 + tw.int64(tw.int8(t) * tw.int8({u} * {self.pick(1, 16, 64)}))] = 1"],
            [f"if {u} > 0: {s}[t * {u} * {self.pick(1, 4, 2**32)}] = 1"],
            [f"v = tw.int8(t + {self.pick(0, 100)})", f"for j in range({self.trips(u)}):",
             f"    if v < 0: {s}[{own}] = 1", f"    v += tw.int8({self.pick(1, 16, 64)})"],
            [f"if t + {u} {self.pick('<', '>')} {u}: {s}[{own}] = 1"],
            [f"v = tw.int8({u} + 120)", f"if v + tw.int8(t) < v: {s}[{own}] = 1"],
        )  # fmt: skip

    def merging(self):
        """One sum on both sides of a branch, where it can wrap on only one."""
        test, total = self.pick("v < 60", "v >= 60", "-9 < v < 9"), f"v + tw.int8({self.pick('t', 5, 9)})"
        start = f"v = tw.int8(max(min({self.uniform()} + {self.pick(0, 120, 122)}, 127), -128))"
        write = f"if w < v: {self.memory}[{self.pick('t', 0, 0)}] = 1"
        return [start, f"if {test}: w = {total}", f"else: w = {total}", write]

    def pitched(self):
        """Rows lie a constant apart."""
        u, s, pitch = self.uniform(), self.memory, self.pick(16, 17, 19)
        width = f"min({u} + {self.pick(0, 14, 18)}, {pitch + self.pick(0, 0, 1)})"
        place = f"(e // w + {self.pick(0, 1)}) * {pitch} + e % w"
        read = f"{s}[e // w * {pitch} + {self.slip(pitch, pitch + 1)} - 1] if w < {pitch} else 0"
        loop = f"for e in range(t, {self.trips('w * 3')}, {self.threads}):"
        return [f"w = {width}", "if w > 0:", f"    {loop}", f"        {s}[{place}] += {self.pick(1, read)}"]

    def views(self):
        u, s = self.uniform(), self.memory
        first, second = f"{s}[:{self.slip(u, f'{u} + 1')}]", f"{s}[{u}:]"
        if self.chance(0.2):  # right for some extents
            return [f"{s}[t * ((y.extent[0] + {self.pick(0, 1)}) % 2)] = 1"]
        guard = self.pick("True", f"t < {u}", f"t <= {u}")
        return [f"if 0 <= {u} < 50 and {guard}:", f"    {first}[t] = 1", f"    {second}[t] = 2"]

    def doubling(self):
        u, s = self.uniform(), self.memory
        barrier = self.slip("b.sync()", "pass", "g.sync()")
        return self.pick(
            [f"d = {u} // 2", "while d > 0:", f"    if t < d: {s}[t] += {s}[t + d]", f"    {barrier}", "    d //= 2"],
            ["d = 1", f"while d < {self.trips(u)}:", f"    if t {self.slip('^', '|')} d > t: {s}[t ^ d] += {s}[t]",
             f"    {barrier}", "    d *= 2"],
            ["d = 0", f"while d < {self.trips(u)}:", f"    if t > d: {s}[t] += {s}[d]", f"    {barrier}", "    d += 1"],
        )  # fmt: skip

    def sweep(self):
        """A loop whose counter stands for a uniform value, or whose trips take care to touch different elements."""
        bound = self.trips(self.uniform())
        head = f"for c in range({self.pick(bound, f'{bound}, -1, -1', f'1, {bound}, 2')}):"
        if self.chance(0.3):
            read = f"{self.memory}[{self.slip('c - 60', 'c + 1', 'c - 1', 'c + 2', 'c - 3')} + 60]"
            return [head, f"    if t == 0: {self.memory}[c + 60] = 1", f"    if t == 1: a += {read}"]
        self.counters.append("c")
        body = [*self.pattern(), self.slip("b.sync()", "pass", "pass", "if c % 2: b.sync()")]
        self.counters.pop()
        return [head, *indented(body)]

    def term(self, depth=0):
        if depth > 1 or self.chance(0.3):
            return self.pick("t", "t", self.uniform, self.uniform, "2", "g.rank")
        return f"({self.term(depth + 1)} {self.pick('+', '+', '-', '*', '//', '%')} {self.term(depth + 1)})"

    def anything(self):
        lines = []
        for access in (f"{self.memory}[t + {self.term(1)}] = 1", f"a += {self.memory}[{self.term()}]"):
            lines += [f"if {self.term(1)} {self.pick('<', '<=', '==', '>')} {self.term(1)}:", f"    {access}"]
        return lines


def indented(lines):
    return [f"    {line}" for line in lines]
