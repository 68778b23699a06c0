"""Damages generated kernels at random. The compiler must accept each, or refuse it with an error of the user's.

For a long campaign: PYTHONPATH=src:tests python -m generated.mutants FIRST_SEED STOP_SEED
"""

import ast
import copy
import random
import runpy
import sys
import warnings
from pathlib import Path

from generated.comparison import campaign
from generated.programs import generate

import tilewright as tw
from tilewright.errors import InternalError

ODD_VALUES = (
    "0", "1", "-1", "3", "64", "2**31", "2**63", "-2**63", "2**70", "0.5", "1e999", "1j", "True", "None", "...", "'s'",
    "()", "(1, 2)", "(4,)", "[n, n]", "{}", "x", "y", "w", "n", "x.T", "x[0]", "y.shape", "x.shape", "x.dtype", "tw",
    "tw.bool", "tw.uint64", "tw.float64", "tw.bfloat16", "tw.float8_e5m2", "tw.tfloat32", "tw.complex64", "tw.char",
    "tw.int128", "tw.types.vector(tw.int16, 3)", "lambda p, q: p", "range(n)", "slice(n)", "tw.arange(4)", "w[0, 0]",
    "tw.zeros((1, 1))", "tw.uint8(n)", "tw.float16(n)", "n > 0", "tw.this_warp()", "tw.local(2)", "f'{n}'",
)  # fmt: skip
FUNCTIONS = [
    *(f"tw.{name}" for name in tw.__all__ if callable(getattr(tw, name))),
    *(f"tw.{module}.{name}" for module in ("coop", "random", "types") for name in getattr(tw, module).__all__),
    *("print", "min", "max", "abs", "len", "int", "float", "bool", "sum", "zip", "divmod", "reversed", "round"),
]
MEMBERS = sorted({name for kind in (tw.Tile, tw.Out, tw.Atomic, tw.WarpGroup) for name in dir(kind) if name[0] != "_"})
OPERATORS = ("+", "-", "*", "/", "//", "%", "@", "&", "|", "^", ">>", "<", "==", "and", "or", "in", "is")


def replacement(chooser, node, others):
    def operand():
        return f"({chooser.choice(ODD_VALUES) if chooser.random() < 0.6 else ast.unparse(chooser.choice(others))})"

    own, rest = f"({ast.unparse(node)})", ", ".join(operand() for _ in range(chooser.choice((0, 0, 1, 1, 2))))
    text = chooser.choice([
        operand(), operand(), f"{own} {chooser.choice(OPERATORS)} {operand()}", f"{own}[{operand()}]",
        f"{chooser.choice(FUNCTIONS)}({own}, {rest})", f"{own}.{chooser.choice(MEMBERS)}({rest})",
        f"{own} if {operand()} else {operand()}", f"{chooser.choice(('-', '~', 'not'))} {own}",
        f"tw.astype(tw.astype({own}, {chooser.choice([v for v in ODD_VALUES if v.startswith('tw.')])}), tw.int32)",
        f"({chooser.choice(FUNCTIONS)}({own}, {rest}), {own})[1]",
    ])  # fmt: skip
    return ast.parse(text, mode="eval").body


def mutate(source, seed):
    chooser, tree = random.Random(seed), ast.parse(source)
    nodes = [node for statement in tree.body[-1].body for node in ast.walk(statement)]
    values = [n for n in nodes if isinstance(n, ast.expr) and isinstance(getattr(n, "ctx", ast.Load()), ast.Load)]
    values = [n for n in values if not any(isinstance(part, ast.Slice) for part in getattr(n, "elts", [n]))]
    if chooser.random() < 0.15:
        body = chooser.choice([tree.body[-1], *(node for node in nodes if isinstance(node, ast.For | ast.If))]).body
        stray = copy.deepcopy(
            chooser.choice([n for n in nodes if isinstance(n, ast.Assign | ast.AugAssign | ast.Expr)])
        )
        body.insert(chooser.randint(0, len(body)), stray)
    else:
        node = chooser.choice(values)
        new = replacement(chooser, node, values)
        node.__class__, node.__dict__ = type(new), vars(new)
    return ast.unparse(tree)


def fate(seed, folder):
    program, path = generate(seed), Path(folder, f"mutant_{seed}.py")
    path.write_text(source := mutate(program.source, seed))
    y, x, w = (
        tw.zeros(shape, dtype, "cpu") for shape, dtype in [(program.shape, tw.int32)] * 2 + [((72, 80), tw.float16)]
    )
    try:
        with warnings.catch_warnings(action="ignore", category=SyntaxWarning):
            runpy.run_path(str(path))["kernel"].compile(y.partition(program.piece), x, w, 1)
    except tw.CompileError as refusal:
        assert not isinstance(refusal, InternalError) and refusal.line, f"{refusal}\n{source}"
        return "refused"
    except ValueError as error:  # what `load_like` raises, in place of the launch
        assert "does not broadcast" in str(error), f"{error!r}\n{source}"
        return "refused"
    return "compiled"


if __name__ == "__main__":
    sys.exit(campaign(fate, *sys.argv[1:]))
