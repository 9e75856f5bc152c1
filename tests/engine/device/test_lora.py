"""Slots for adapters and new weights, against `peft` and transformers."""

import copy
import gc
import weakref

import jax
import numpy as np
import peft
import pytest
import torch

import tpu_models as tm
from tests.compiles import compilations
from tests.families import FAMILIES, checkpoint, log_softmax, make_reference, random_tokens, reference_logits
from tests.families import reference as reference_of

SIZES = {"max_num_seqs": 8, "max_num_batched_tokens": 16, "block_size": 4, "max_model_len": 64}
PROMPT = random_tokens(13).tolist()
PARAMS = tm.SamplingParams(temperature=0, max_tokens=4, logprobs=0)


def adapter(folder, name="llama", seed=0, rank=4, targets=("q_proj", "o_proj", "down_proj")):
    """PEFT's model, which it also saves."""
    torch.manual_seed(seed)
    config = peft.LoraConfig(r=rank, lora_alpha=16, target_modules=list(targets), init_lora_weights=False)
    model = peft.get_peft_model(copy.deepcopy(reference_of(name)), config).eval()
    model.save_pretrained(folder)
    return model


def error(result, reference):
    """Of the log-probabilities of the generated tokens."""
    (output,) = result.outputs
    expected = log_softmax(reference_logits(reference, [PROMPT + output.token_ids]))[0, len(PROMPT) - 1 :]
    found = [each[token].logprob for each, token in zip(output.logprobs, output.token_ids, strict=True)]
    return np.abs(found - expected[range(len(found)), output.token_ids]).max()


@pytest.fixture(scope="module", params=["auto", "xla"])
def llm(request):
    return tm.LLM(checkpoint("llama"), max_lora_rank=6, max_loras=2, backend=request.param, **SIZES)


def test_each_request_of_a_batch_has_its_own_adapter_and_its_own_pages(llm, tmp_path):
    targets = [["q_proj", "v_proj"], ["up_proj"], ["k_proj", "down_proj"]]
    models = {
        tmp_path / str(n): adapter(tmp_path / str(n), "llama", n, 2 + 2 * n, targets[n]) for n in range(3)
    }
    models[None] = reference_of("llama")
    loras = [*models, *reversed(models)]
    results = llm.generate([PROMPT] * len(loras), PARAMS, lora=loras)
    for lora, result in zip(loras, results, strict=True):
        errors = {other: error(result, model) for other, model in models.items()}
        assert errors.pop(lora) < 1e-4 < 0.01 < min(errors.values())
    assert [result.num_cached_tokens for result in results[4:]] == [12] * 4


def test_an_adapter_that_is_saved_again_is_read_again_and_nothing_compiles(llm, tmp_path):
    llm.warmup()
    for seed in (5, 6):
        model = adapter(tmp_path, seed=seed)
        with compilations() as compiled:
            (result,) = llm.generate([PROMPT], PARAMS, lora=tmp_path)
            streamed = [
                t for delta in llm.stream(PROMPT, PARAMS, lora=str(tmp_path)) for t in delta.token_ids
            ]
        assert error(result, model) < 1e-4 and streamed == result.outputs[0].token_ids and not compiled


@pytest.mark.slow
@pytest.mark.parametrize("name", ["deepseek", "gpt-oss", "llama4", "qwen2"])
def test_slots_serve_other_families(name, tmp_path):
    model = adapter(tmp_path, name, targets=["o_proj", "q_b_proj" if name == "deepseek" else "q_proj"])
    llm = tm.LLM(checkpoint(name), max_lora_rank=4, **SIZES)
    assert error(llm.generate([PROMPT], PARAMS, lora=tmp_path)[0], model) < 1e-4


def test_slots_work_on_quantized_weights_and_beside_the_models_own_adapter(tmp_path):
    ours = tm.load(checkpoint("llama"), quantization="int8")
    theirs = adapter(tmp_path, targets=["q_proj", "down_proj"])
    tm.load_lora(ours, tmp_path)
    llm = tm.LLM(ours, max_lora_rank=4, **SIZES)
    for layer in theirs.modules():
        if isinstance(layer, peft.tuners.lora.LoraLayer):
            layer.scaling["default"] *= 2
    once, twice = llm.generate([PROMPT] * 2, PARAMS, lora=[None, tmp_path])
    assert error(twice, theirs) < 0.05 < error(once, theirs)


def test_adapters_that_do_not_fit_are_refused(llm, tmp_path):
    adapter(tmp_path, rank=7)
    for lora, message in [(tmp_path, "rank 7.*is 6"), ([None, None], "1 prompts and 2"), (3, "folders")]:
        with pytest.raises(tm.Error, match=message):
            llm.generate([PROMPT], lora=lora)
    with pytest.raises(tm.Error, match="max_lora_rank"):
        tm.LLM(checkpoint("llama"), **SIZES).generate([PROMPT], lora=tmp_path)
    adapter(tmp_path, "deepseek", targets=["kv_b_proj"])
    with pytest.raises(tm.Error, match=r"no slot.*kv_b_proj"):
        tm.LLM(checkpoint("deepseek"), max_lora_rank=4, **SIZES).generate([PROMPT], lora=tmp_path)


@pytest.mark.parametrize(
    "name", ["llama", *(pytest.param(name, marks=pytest.mark.slow) for name in ("deepseek", "gpt-oss"))]
)
def test_new_weights_leave_nothing_stale_and_compile_nothing(name, tmp_path):
    newer = make_reference(*FAMILIES[name], seed=1)
    newer.save_pretrained(tmp_path)
    llm, model = tm.LLM(checkpoint(name), **SIZES), tm.load(tmp_path)
    llm.warmup()
    before = llm.generate([PROMPT], PARAMS)[0]
    with compilations() as compiled:
        llm.update_weights(model)
        after = llm.generate([PROMPT], PARAMS)[0]
    assert error(after, newer) < 1e-4 < 0.1 < error(before, newer)
    assert after.num_cached_tokens == 0 and not compiled


def test_an_open_stream_goes_on_with_the_new_adapters(tmp_path):
    model = tm.load(checkpoint("llama"))
    adapter(tmp_path, seed=1)
    tm.load_lora(model, tmp_path)
    llm = tm.LLM(model, **SIZES)
    llm.warmup()
    stream = llm.stream(PROMPT, PARAMS)
    tokens = PROMPT + next(stream).token_ids
    newer = adapter(tmp_path, seed=2)
    tm.load_lora(model, tmp_path)
    with compilations() as compiled:
        llm.update_weights(model)
        delta = next(stream)
    (token,), (logprobs,) = delta.token_ids, delta.logprobs
    expected = log_softmax(reference_logits(newer, [tokens]))[0, -1]
    assert logprobs[token].logprob == pytest.approx(expected.max(), abs=1e-4) and not compiled


def test_after_a_step_that_donates_the_model_the_engine_asks_for_its_weights():
    model = tm.load(checkpoint("llama"))
    llm = tm.LLM(model, **SIZES)
    model = jax.jit(lambda model: jax.tree.map(lambda x: x + 0, model), donate_argnums=0)(model)
    with pytest.raises(tm.Error, match="update_weights"):
        llm.generate([PROMPT], PARAMS)
    llm.update_weights(model)
    assert error(llm.generate([PROMPT], PARAMS)[0], reference_of("llama")) < 1e-4


def test_old_weights_are_freed():
    model = tm.load(checkpoint("llama"))
    llm, counts = tm.LLM(model, **SIZES), []
    for _ in range(3):
        llm.update_weights(model)
        llm.generate([PROMPT], PARAMS)
        gc.collect()
        counts.append(len(jax.live_arrays()))
    assert len(set(counts)) == 1


def test_another_model_is_refused_and_the_engine_stays_as_it_was(llm):
    for other, message in [
        (tm.load(checkpoint("llama-biased")), "not the engine's"),
        ("folder", "not a str"),
    ]:
        with pytest.raises(tm.Error, match=message):
            llm.update_weights(other)
    assert error(llm.generate([PROMPT], PARAMS)[0], reference_of("llama")) < 1e-4


@pytest.mark.parametrize("quantization", [None, "int8"])
def test_new_weights_are_packed_and_unchanged_ones_are_not(quantization, monkeypatch):
    model = tm.load(checkpoint("llama"), quantization=quantization)
    llm = tm.LLM(model, max_model_len=32)
    backend, shapes = llm.engine.backend, []
    if not backend.packs:
        pytest.skip("this backend shares the model's own arrays")

    original = type(backend).pack

    def pack(self, weight, activations):
        shapes.append(weight.shape)
        return original(self, weight, activations)

    monkeypatch.setattr(type(backend), "pack", pack)
    layer = model.layers[1].mlp.up_proj
    for _ in range(2):
        layer.weight.set_value(jax.tree.map(lambda x: x[::-1], layer.weight.get_value()))
        llm.update_weights(model)
    assert shapes == [(96, 64)] * 2
    held = [weakref.ref(x) for x in jax.tree.leaves(llm.engine.model.layers[0].mlp.up_proj.weight)]
    del llm
    gc.collect()
    assert all(reference() is None for reference in held)
