"""Random formulas of literals, integers and `float` parameters, stored to float64, against what Python makes of them.

For a long campaign: PYTHONPATH=src:tests python -m generated.formulas FIRST_SEED STOP_SEED DEVICE ...
"""

import sys
import textwrap

import numpy as np
from generated.comparison import campaign, kernel_in, running_on
from generated.programs import Writer

import tilewright as tw

COUNT = 32
TOLERANCE = 1e-11  # far above float64's rounding, and far below float32's
KERNELS = (
    "@tw.thread_kernel(threads=32)\ndef kernel(y: tw.Out, x: tw.In, dt: float, g: float, n: int):\n"
    "    i = tw.this_block().rank\n    y[i] = formula(x[i], i, dt, g, n)",
    "@tw.kernel\ndef kernel(y: tw.Out, x: tw.In, dt: float, g: float, n: int):\n"
    "    for i in range(y.extent[0]):\n        y[i] = formula(x[i], i, dt, g, n)",
)


class FormulaWriter(Writer):
    """Every value is positive and every step well conditioned, so that a fused or reordered sum changes little."""

    def source(self):
        result = self.pick("p", "p + q", "x * p + q", "x + n * q", "tw.float64(p) / q", "p if q > 0.7 else x")
        body = "\n".join(["    p, q = 0.3, dt", *self.block(0), f"    return {result}"])
        helper = "def mix(a, b, by=0.1):\n    return a * by + b * (1 - by)"
        head = f"import math\nimport tilewright as tw\nTHIRD = 1 / 3\n{helper}\ndef formula(x, i, dt, g, n):"
        return f"{head}\n{body}\n{self.pick(*KERNELS)}\n"

    def integer(self):
        return self.pick("(i + 1)", "n", "(i % 3 + n)", "(n * 16777217)", *(f"(abs({k}) + 1)" for k in self.counters))

    def value(self, depth=0):
        if depth > 2 or self.chance(0.25):
            leaves = ("p", "q", "dt", "g", "0.1", "1.7", "THIRD", "math.pi", *["x"] * self.chance(0.3))
            return self.pick(*leaves, f"({self.integer()} / {self.integer()})", f"float({self.integer()})")
        a, b = self.value(depth + 1), self.value(depth + 1)
        return self.pick(
            *(f"({a} {operator} {b})" for operator in "++*/"), f"({a} {self.pick('*', '/')} {self.integer()})",
            f"{self.pick('min', 'max', 'mix', 'math.hypot', 'math.atan2')}({a}, {b})", f"sum([{a}, {b}, 0.1])",
            f"math.{self.pick('sqrt', 'log1p', 'tanh', 'atan', 'erf')}({a})", f"({a} ** {self.pick('2', '0.3', '-1')})",
            f"(2 + math.{self.pick('sin', 'cos', 'exp')}(-min({a}, 3)))", f"({a} if {self.condition()} else {b})",
            f"({a} * 1e-60 * i * 1e60 + {b})", f"(lambda w: w * {a})({b})",
        )  # fmt: skip

    def simple(self):
        name = self.pick("p", "q")
        return self.pick(f"{name} = math.log1p({self.value()})", f"{name} += min({self.value()}, 9)", "p, q = q, p")

    def condition(self):
        """In float32 the first is never true."""
        return self.pick("dt + 1e-9 * (i % 2) > dt", "i % 3 == 1", "n > 2", "x > 0.5", f"{self.pick('p', 'q')} > 0.777")

    def trips(self):
        return self.pick("n", "i % 4")

    def leave(self):
        return self.pick(f"return {self.value(2)}", *["break", "continue"] * 2 * bool(self.counters))


def evaluate(seed, folder, *names):
    source, random = FormulaWriter(seed).source(), np.random.default_rng(seed)
    x, scalars = random.uniform(0.1, 1, COUNT), (*random.uniform(0.1, 1, 2).tolist(), 2 + seed % 3)
    exec(source.partition("\n@")[0].replace("tw.float64", "float"), python := {})
    expected = [python["formula"](each, i, *scalars) for i, each in enumerate(x.tolist())]
    for name in names:
        with running_on(name) as place:
            kernel_in(source, folder)(tw.partition(y := place(np.zeros(COUNT)), COUNT), place(x), *scalars)
        np.testing.assert_allclose(y.tolist(), expected, TOLERANCE, err_msg=f"{name}\n{textwrap.indent(source, '  ')}")
    return "agreed"


if __name__ == "__main__":
    sys.exit(campaign(evaluate, *sys.argv[1:]))
