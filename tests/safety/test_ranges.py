"""Random index arithmetic. A check that the analysis drops must be one that no block would fail."""

import operator

from hypothesis import given, settings
from hypothesis import strategies as st

import tilewright as tw
from tilewright.safety.bounds import verdict

BINARY = (
    operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod, operator.and_, operator.or_,
    operator.xor, operator.lshift, operator.rshift, min, max, tw.cdiv,
)  # fmt: skip
UNARY = (operator.neg, abs, operator.invert, tw.int8, tw.uint8, tw.int32)
COMPARISONS = (operator.lt, operator.le, operator.eq, operator.ne, operator.ge)
NUMBERS = st.integers(-3, 9) | st.sampled_from([127, 2**31 - 1, -(2**31), 2**62, -(2**63)])
TREES = st.recursive(
    st.sampled_from(["i", "n", "block", "length"]) | NUMBERS,
    lambda inner: st.tuples(st.sampled_from(BINARY), inner, inner) | st.tuples(st.sampled_from(UNARY), inner),
    max_leaves=4,
)


def evaluate(tree, names):
    if isinstance(tree, tuple):
        return tree[0](*[evaluate(part, names) for part in tree[1:]])
    return names[tree] if isinstance(tree, str) else tw.int64(tree)


def body(out: tw.Out, x: tw.In, n: int, STOP: tw.Const, STEP: tw.Const, GUARD: tw.Const, INDEX: tw.Const):
    names = {"i": tw.int64(1), "n": n, "block": out.index[0], "length": x.shape[0]}
    total = 0
    for i in range(0 if STEP > 0 else 5, max(min(int(evaluate(STOP, names)), 9), -4), STEP):
        now = {**names, "i": i}
        if evaluate(GUARD, now):
            continue
        total = total * 3 + x[evaluate(INDEX, now)]
    out.store(total)


def outcome(*args):
    out = tw.zeros(3, tw.int64)
    try:
        tw.kernel(body)(out.partition(1), tw.arange(1, 7), *args)
        return out.tolist()
    except tw.BoundsError:
        return "fault"


@settings(max_examples=300)
@given(NUMBERS, TREES, st.sampled_from([1, 2, -1, -3]), st.tuples(st.sampled_from(COMPARISONS), TREES, TREES), TREES)
def test_a_kernel_agrees_with_its_twin_that_checks_everything(cpu, monkeypatch, n, stop, step, guard, index):
    proved = outcome(n, stop, step, guard, index)
    with monkeypatch.context() as patch:
        patch.setattr(verdict.Bounds, "judge", lambda self, argument: verdict.Verdict(self.sites, narrow=False))
        patch.setattr(verdict.Bounds, "certain_fault", lambda *args: None)
        assert proved == outcome(n, stop, step, guard, index)
