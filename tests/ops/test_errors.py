"""A bad length, page, offset, expert, target or number is an error that names the caller's argument."""

import numpy as np
import pytest

import tilewright as tw
from tilewright import ops


def message_of(call):
    with pytest.raises(tw.BoundsError) as caught:
        call().numpy()
    assert "tw.segments" not in str(caught.value)
    return caught.value.message


def paged(pages, lengths, offsets=None, page_size=4):
    q, cache = tw.ones((offsets[-1] if offsets else 2, 2, 16), tw.float16), tw.ones((4, page_size, 2, 16), tw.float16)
    packing = {"offsets": tw.tensor(offsets)} if offsets else {}
    return ops.paged_attention(q, cache, cache, tw.tensor(pages), tw.tensor(lengths), **packing)


@pytest.mark.parametrize(
    ("lengths", "offsets", "words"),
    [
        ([9, 3], None, "`lengths[0]` is 9, but a row of `pages` holds from 0 to 8 tokens"),
        ([3, -1], None, "`lengths[1]` is -1, but"),
        ([2, 3], [0, 4, 5], "`lengths[0]` is 2, but must count the sequence's 4 new tokens"),
        ([6, 300], [0, 5, 5], "`lengths[1]` is 300, but a row"),
    ],
)
def test_a_bad_length(any_device, lengths, offsets, words):
    assert words in message_of(lambda: paged([[2, 0], [1, 3]], lengths, offsets))


@pytest.mark.parametrize("page_size", [4, 128])
def test_a_bad_page(any_device, page_size):
    text = message_of(lambda: paged([[2, 9], [1, 3]], [page_size + 1, 3], page_size=page_size))
    assert text.startswith("in `pages`, index 9 is out of range for axis 0 of `")
    assert "`keys`" in text or "`values`" in text


@pytest.mark.parametrize(
    ("offsets", "key_offsets", "words"),
    [
        ([0, 2, 3], [0, 5, 12], "`offsets` end at 3, not 4"),
        ([0, 2, 4], [0, 5, 9], "`key_offsets` end at 9, not 12"),
        ([0, 2, 4], [3, 5, 12], "`key_offsets` start at 3, not 0"),
        ([0, 4, 4], [0, 4, 99], "entry 2 of `key_offsets` is 99, which is past the end, 12"),
        ([0, 2, 2, 4], [0, 8, 3, 12], "entry 2 of `key_offsets` is 3, which is less than the 8 before it"),
        ([0] * 300 + [4], [0] * 299 + [-1, 12], "entry 299 of `key_offsets` is -1"),
    ],
)
def test_bad_offsets_in_the_forward_pass(any_device, offsets, key_offsets, words):
    q, k = tw.ones((4, 1, 16)), tw.ones((12, 1, 16))
    packing = {"offsets": tw.tensor(offsets), "key_offsets": tw.tensor(key_offsets)}
    assert words in message_of(lambda: ops.attention(q, k, k, **packing))


def test_bad_offsets_of_groups(any_device):
    text = message_of(lambda: ops.grouped_matmul(tw.ones((4, 8)), tw.ones((2, 8, 8)), tw.tensor([0, 1, 3])))
    assert text == "`offsets` end at 3, not 4"


def test_bad_key_offsets_leave_pytorch_zeros(gpu):
    torch = pytest.importorskip("torch")
    q, k = torch.ones(4, 1, 16, device="cuda"), torch.ones(12, 1, 16, device="cuda")
    packing = {"offsets": torch.tensor([0, 2, 4]).cuda(), "key_offsets": torch.tensor([0, 5, 12]).cuda()}
    assert ops.attention(q, k, k, **packing).all()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):  # so that no launch raises before there is a result
        o = ops.attention(q, k, k, **packing)
    packing["key_offsets"][-1] = 9
    graph.replay()
    assert not o.any()
    with pytest.raises(tw.BoundsError, match="`key_offsets` end at 9, not 12"):
        tw.synchronize()


@pytest.mark.parametrize("wrong", [np.int8(-3), np.int64(7), np.uint8(200)], ids=str)
def test_a_bad_target(any_device, wrong):
    targets = tw.tensor(np.array([0, wrong, 6], wrong.dtype))
    text = message_of(lambda: ops.linear_cross_entropy(tw.ones((3, 8)), tw.ones((7, 8)), targets))
    assert f"in `targets`, index {wrong} is out of range for 7 classes" in text


def attention(x, **options):
    return ops.attention(*[x[None, None]] * 3, **options)


def paged_attention(x, **options):
    cache = x[None, :, None]
    return ops.paged_attention(x[:1, None], cache, cache, tw.tensor([[0]]), tw.tensor([3]), **options)


def sample(x, **options):
    return ops.sample(x, 1, **options)


def cross_entropy(x, **options):
    return ops.cross_entropy(x, ops.argmax(x), **options)


NUMBERS = {
    attention: ["scale", "softcap", "window"],
    paged_attention: ["scale", "softcap", "window"],
    sample: ["temperature", "top_k", "top_p"],
    cross_entropy: ["ignore_index", "label_smoothing"],
    lambda x, **options: ops.histogram(x, **{"bins": 2, "low": 0, "high": 1} | options): ["bins", "low", "high"],
    lambda x, p: ops.dropout(x, p, 0): ["p"],
    ops.topk: ["k"],
}


@pytest.mark.parametrize(("call", "name"), [(call, name) for call, names in NUMBERS.items() for name in names])
def test_what_is_no_number_is_refused_by_name(cpu, call, name):
    for wrong, words in (tw.tensor([1, 1]), r"a tensor of shape \(2,\)"), ([1, 1], r"\[1, 1\]"):
        with pytest.raises(TypeError, match=f"`{name}` must be (one number|an integer), not {words}"):
            call(tw.ones((3, 16)), **{name: wrong})


@pytest.mark.parametrize(
    ("call", "name"), [(attention, "scale"), (attention, "softcap"), (cross_entropy, "label_smoothing")]
)
def test_a_tensor_of_one_number_is_read_at_each_call_and_may_want_no_gradient(cpu, call, name):
    torch = pytest.importorskip("torch")
    x, learnt = torch.linspace(-1, 1, 48).reshape(3, 16), torch.tensor(0.5, requires_grad=True)
    with pytest.raises(TypeError, match=f"`{name}` is read as a number, so it would get no gradient"):
        call(x, **{name: learnt})
    with torch.no_grad():
        for value in 0.5, 0.25:
            assert torch.equal(call(x, **{name: learnt.fill_(value)}), call(x, **{name: value}))


def test_a_draw_has_no_gradient_to_miss(cpu):
    torch = pytest.importorskip("torch")
    x, learnt = torch.linspace(-1, 1, 48).reshape(3, 16), torch.tensor(0.5, requires_grad=True)
    assert torch.equal(sample(x, temperature=learnt, top_k=torch.tensor(4)), sample(x, temperature=0.5, top_k=4))


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda x: sample(x, temperature=None), TypeError, "`temperature` must be one number, not None"),
        (lambda x: cross_entropy(x, ignore_index=None), TypeError, "`ignore_index` must be an integer, not None"),
        (lambda x: attention(x, causal="end"), TypeError, "`causal` must be a bool, not 'end'; `align`"),
        (lambda x: ops.attention(x, None, x), TypeError, "`k` of ops.attention: expected a tensor, not NoneType"),
        (lambda x: sample(x.astype(tw.int32)), TypeError, "this needs floats, but `logits` is int32"),
        (
            lambda x: ops.paged_attention(x[:, None], *[x[None, :, None]] * 2, tw.tensor([[0]]), tw.tensor([3])),
            ValueError,
            "`q` has 3 rows, and `pages` 1; for several new tokens in a sequence, pass `offsets`",
        ),
    ],
)
def test_other_mistakes(cpu, call, error, words):
    with pytest.raises(error, match=words):
        call(tw.ones((3, 16)))
