"""Every family in bfloat16 on every backend. Each bound is the error of transformers, rounding as much."""

import copy
import functools

import numpy as np
import pytest

import tpu_models as tm
from tests.families import THOROUGH, checkpoint, log_softmax, random_tokens, reference, reference_logits
from tpu_models.evaluation.scoring import log_probs
from tpu_models.kernels import cpu, select
from tpu_models.kernels.cpu import library
from tpu_models.kernels.gpu import GpuBackend
from tpu_models.kernels.xla import XlaBackend

TOKENS = random_tokens(40)
SMALL = {"block_size": 4, "num_blocks": 15, "max_model_len": 60, "max_num_batched_tokens": 12}
EXACT = ("router.weight", "router.bias", "gate.weight", "sinks")
every_family = pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name == "deepseek" else pytest.mark.slow) for name in THOROUGH]
)


@functools.cache
def twin(name):
    """The float32 model, with the weights that bfloat16 holds."""
    model = copy.deepcopy(reference(name))
    for path, parameter in model.named_parameters():
        if not path.endswith(EXACT):
            parameter.data = parameter.data.bfloat16().float()
    return model


def rounded_logits(model, inputs):
    """With keys and values rounded to bfloat16, and if `inputs`, whatever meets a bfloat16 weight."""
    import torch

    exact = {
        parameter.untyped_storage().data_ptr(): path.endswith(EXACT)
        for path, parameter in model.named_parameters()
    }

    class Rounding(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function.__name__ in ("linear", "matmul", "bmm", "grouped_mm", "_grouped_mm"):
                left, right, *rest = args
                storage = right.untyped_storage().data_ptr()
                if storage not in exact:
                    args = (left, right.bfloat16().float(), *rest)
                elif inputs and not exact[storage]:
                    args = (left.bfloat16().float(), right, *rest)
            return function(*args, **kwargs or {})

    model.set_experts_implementation("eager")
    with Rounding():
        return reference_logits(model, [TOKENS])[0]


def error(name, logits):
    """The median, since a near tie in a router may fall either way and then moves that token's whole row."""
    return np.median(np.abs(log_softmax(logits) - log_softmax(reference_logits(twin(name), [TOKENS])[0])))


@every_family
@pytest.mark.parametrize("isa", library.supported()[-2:] if cpu.available() else [])
def test_native_bfloat16_stays_near_float32_on_the_same_weights(name, isa, monkeypatch):
    monkeypatch.setenv("TPU_MODELS_CPU_ISA", isa)
    llm = tm.LLM(checkpoint(name), dtype="bfloat16", backend="cpu", **SMALL)
    bound = error(name, rounded_logits(twin(name), inputs=isa in ("i8mm", "avx512", "amx")))
    assert error(name, log_probs(llm, TOKENS)) < 1.5 * bound


@every_family
@pytest.mark.parametrize(
    "backend",
    [
        pytest.param(XlaBackend(), id="xla"),
        pytest.param(XlaBackend("tpu"), id="xla-for-a-tpu", marks=pytest.mark.slow),
        pytest.param(GpuBackend(interpret=True), id="gpu-interpreted", marks=pytest.mark.slow),
    ],
)
def test_bfloat16_errs_no_more_than_in_transformers(name, backend, monkeypatch):
    monkeypatch.setattr(select, "_native", lambda *_: backend)
    llm = tm.LLM(checkpoint(name), dtype="bfloat16", **SMALL)
    bound = error(name, reference_logits(copy.deepcopy(twin(name)).bfloat16(), [TOKENS])[0])
    assert llm.stats()["backend"] == backend.name
    assert error(name, log_probs(llm, TOKENS)) < 1.5 * bound
