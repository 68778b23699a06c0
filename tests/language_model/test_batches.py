"""Several sequences at once, over the paged cache."""

import numpy as np
import pytest
from language_model.saved import TABLE, Saved
from llm.checkpoint import Checkpoint
from llm.matrices import Matrix
from llm.model import Model

import tilewright as tw
from tilewright import ops

PROMPTS = [list(range(3, 66)), [7], [9, 8, 70]]  # the first grows into a second page


def model_of(saved, capacity, **options):
    checkpoint = Checkpoint(saved.write())
    return Model(checkpoint.config, checkpoint.reader(), tw.float32, capacity, **options)


def test_each_sequence_goes_as_it_would_alone_even_beside_a_nan(real_device, tmp_path):
    saved = Saved(tmp_path, family="Qwen3")
    saved.weights[TABLE][200] = np.nan
    prompts = [PROMPTS[0], [5, 200, 6], *PROMPTS[1:]]
    batch, alone = model_of(saved, [len(prompt) + 3 for prompt in prompts]), model_of(saved, 66)
    generated, logits = np.transpose(list(batch.generate_batch(prompts, 3))), batch.logits.numpy()
    assert np.isnan(logits[1]).all()
    assert batch.lengths.tolist() == [66, 6, 4, 6]
    for number in (0, 2, 3):
        assert list(alone.generate(prompts[number], 3)) == generated[number].tolist()
        np.testing.assert_allclose(logits[number], alone.logits.numpy(), rtol=0, atol=1e-4, equal_nan=False)

    batch.prefill(PROMPTS[0], [7], [7], [7])  # the NaN is still in the second's page, past its end
    batch.step.replay()
    np.testing.assert_allclose(batch.logits[1].numpy(), batch.logits[2].numpy(), rtol=0, atol=1e-4, equal_nan=False)


def test_the_choice_and_the_matrices_can_be_replaced(cpu, tmp_path):
    saved = Saved(tmp_path)

    class Transposed(Matrix):
        def __init__(self, parts, depth):
            self.weight = tw.tensor(np.concatenate([saved.weights[f"{name}.weight"] for name in parts]).T, tw.float32)

        def multiply(self, x):
            return ops.matmul(x, self.weight)

    models = [model_of(saved, [4, 6], choose=lambda _, lengths: lengths * 10, load=load) for load in (None, Transposed)]
    for model in models:
        assert list(model.generate_batch(PROMPTS[1:], 2)) == [[10, 30], [20, 40]]
    np.testing.assert_allclose(*(model.logits.numpy() for model in models), rtol=0, atol=1e-4, equal_nan=False)


def test_a_sequence_cannot_outgrow_its_pages(cpu, tmp_path):
    model = model_of(Saved(tmp_path), [64, 100])
    with pytest.raises(ValueError, match="holds 2 sequences, but got 1 prompts"):
        model.prefill([1])
    with pytest.raises(ValueError, match="from 1 to 64 tokens, not 65"):
        model.prefill([1] * 65, [1])
    model.prefill([1] * 64, [1])
    with pytest.raises(tw.BoundsError):
        model.step.replay()
        model.tokens.tolist()
