import math

import numpy as np
import pytest

from tpu_models.checkpoints.quantized import corpus
from tpu_models.evaluation.perplexity import measure
from weight_mapping.errors import InputError


def constant(*probabilities):
    return lambda tokens: np.log(np.tile(np.float32(probabilities), (len(tokens), 1)))


def test_figures_worked_out_by_hand():
    quality = measure([[0, 0, 1], [1, 1]], constant(0.2, 0.8), constant(0.75, 0.25))
    assert quality.tokens == 3
    assert quality.perplexity == pytest.approx((0.2 * 0.8 * 0.8) ** (-1 / 3))
    assert quality.against_perplexity == pytest.approx((0.75 * 0.25 * 0.25) ** (-1 / 3))
    assert quality.kl == pytest.approx(0.75 * math.log(0.75 / 0.2) + 0.25 * math.log(0.25 / 0.8))
    assert quality.top1_agreement == 0


def test_a_model_agrees_with_itself():
    quality = measure([[0, 1] * 100], constant(0.2, 0.8), constant(0.2, 0.8))
    assert (quality.kl, quality.top1_agreement) == (0, 1)


def test_vocabularies_must_agree():
    with pytest.raises(InputError, match="2 and 3 tokens"):
        measure([[0, 1]], constant(0.5, 0.5), constant(0.5, 0.25, 0.25))


@pytest.mark.parametrize(
    ("adds_bos", "limit", "expected"),
    [
        (False, None, [[1, 2, 3], [4, 5, 6]]),
        (False, 5, [[1, 2, 3], [4, 5]]),
        (True, None, [[0, 1, 2], [0, 3, 4], [0, 5, 6], [0, 7]]),
    ],
)
def test_windows(adds_bos, limit, expected):
    class Digits:
        bos_token_id = 0

        def __call__(self, text, add_special_tokens=True, verbose=True):
            return {"input_ids": [0] * (adds_bos and add_special_tokens) + [int(digit) for digit in text]}

    assert corpus.windows("1234567", Digits(), 3, limit) == expected
