"""Overrides, new tokens, embeddings, masks and caches of one's own, against transformers."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import transformers

import tpu_models as tm
from tests.families import FAMILIES, checkpoint, log_softmax, random_tokens, reference, reference_logits

TOKENS = random_tokens(2, 20)
run = jax.jit(lambda model, *arguments, **named: model(*arguments, **named))


def some(quick, slow):
    return pytest.mark.parametrize(
        "family", [*quick, *(pytest.param(x, marks=pytest.mark.slow) for x in slow)]
    )


def theirs(folder, **changes):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager", **changes)


@some(["qwen2"], ["gpt2", "deepseek", "llama4", "smollm3"])
def test_dropped_layers_leave_the_first_ones_and_export(family, tmp_path):
    model = tm.load(checkpoint(family), hf_overrides={"num_hidden_layers": 1})
    expected = reference(family)(torch.tensor(TOKENS), output_hidden_states=True).hidden_states[1].detach()
    found = model(TOKENS, readout=["layers.0"])["layers.0"]
    np.testing.assert_allclose(found, expected, atol=1e-4)
    tm.save(model, tmp_path / "saved", format="safetensors")
    saved = theirs(tmp_path / "saved")
    assert saved.config.num_hidden_layers == 1
    np.testing.assert_allclose(run(model, TOKENS), reference_logits(saved, TOKENS), atol=1e-4)


def test_overridden_values_count_from_either_format(tmp_path):
    rope = {"rope_type": "linear", "factor": 2.0, "rope_theta": 50.0}
    expected = reference_logits(theirs(checkpoint("llama"), rope_parameters=rope, rms_norm_eps=0.01), TOKENS)
    tm.save(tm.load(checkpoint("llama")), tmp_path / "orbax")
    older = {"rope_theta": 50.0, "rope_scaling": {"rope_type": "linear", "factor": 2.0}}
    for source, changes in ((checkpoint("llama"), older), (tmp_path / "orbax", {"rope_parameters": rope})):
        model = tm.load(source, hf_overrides=changes | {"rms_norm_eps": 0.01, "tie_word_embeddings": False})
        np.testing.assert_allclose(run(model, TOKENS), expected, atol=1e-4)
        assert model.lm_head is not None
    for changes, named in (
        ({"num_hiden_layers": 1}, "num_hiden_layers"),
        ({"num_hidden_layers": 9}, "missing"),
        ({"intermediate_size": 8}, "misshapen"),
        ([1], "must be a dict"),
    ):
        with pytest.raises(tm.Error, match=named):
            tm.LLM(checkpoint("llama"), hf_overrides=changes)


def test_a_model_from_a_dict_takes_new_tokens_and_is_saved_and_served(tmp_path):
    config = json.loads((checkpoint("qwen3") / "config.json").read_text()) | {"tie_word_embeddings": False}
    model, same, other = (tm.load(config, weights="random", seed=seed) for seed in (1, 1, 2))
    before = run(model, TOKENS)
    assert (before == run(same, TOKENS)).all() and not np.allclose(before, run(other, TOKENS), atol=1e-2)
    size = config["vocab_size"]
    tm.resize_token_embeddings(model, size + 3)
    after = run(model, TOKENS)
    np.testing.assert_allclose(after[..., :size], before, atol=1e-6)
    np.testing.assert_allclose(after[..., -1], before.mean(-1), atol=1e-5)
    tm.save(model, tmp_path / "saved", format="safetensors")
    prompt = [size + 2, *TOKENS[0].tolist()]
    expected = log_softmax(reference_logits(theirs(tmp_path / "saved"), [prompt])[0, -1])
    llm = tm.LLM(model, max_model_len=32, max_num_seqs=1)
    (found,) = llm.generate(prompt, tm.SamplingParams(max_tokens=1, logprobs=-1))[0].outputs[0].logprobs
    np.testing.assert_allclose([found[token].logprob for token in range(size + 3)], expected, atol=1e-4)
    with pytest.raises(tm.Error, match='weights="random"'):
        tm.load(config)
    with pytest.raises(tm.Error, match="float"):
        tm.resize_token_embeddings(tm.load(config, weights="abstract"), 5)


@some(["qwen2"], ["gpt-oss", "deepseek", "gemma3", "gpt2"])
def test_embeddings_and_a_mask_of_ones_own(family):
    model = tm.load(checkpoint(family))
    rng = np.random.default_rng(0)
    embeds = rng.normal(size=(2, 20, model.config.hidden_size)).astype(np.float32)
    allowed = (rng.random((2, 1, 20, 20)) < 0.5) | np.eye(20, dtype=bool)
    positions = rng.integers(0, 20, (2, 20))
    additive = torch.tensor(np.where(allowed, 0, -1e30).astype(np.float32))
    given = {"inputs_embeds": torch.tensor(embeds), "position_ids": torch.tensor(positions)}
    expected = reference(family)(
        **given, attention_mask=additive, labels=torch.tensor(TOKENS), use_cache=False
    )
    ours = {"inputs_embeds": embeds, "attention_mask": allowed, "position_ids": positions}
    np.testing.assert_allclose(run(model, **ours), expected.logits.detach(), atol=1e-4)
    assert jax.jit(tm.loss)(model, labels=TOKENS, **ours) == pytest.approx(expected.loss.item(), abs=1e-4)


@some(["qwen2", "qwen3.5"], [name for name in FAMILIES if name not in ("qwen2", "qwen3.5", "phi3")])
def test_a_cache_under_scan_gives_the_logits_of_the_whole_sequence(family):
    """The first row is padded on the left. Phi-3's tiny config changes its RoPE with the length."""
    model = tm.load(checkpoint(family))
    mask = np.arange(12) >= [[3], [0]]

    @jax.jit
    def decode(model, cache):
        first, cache = model(TOKENS[:, :12], mask, cache=cache)
        _, later = jax.lax.scan(lambda c, x: model(x, cache=c)[::-1], cache, TOKENS[:, 12:].T[..., None])
        return jnp.concatenate([first, later[:, :, 0].swapaxes(0, 1)], axis=1)

    found = decode(model, tm.init_cache(model, batch_size=2, max_length=23))
    for row, start in enumerate((3, 0)):
        expected = reference_logits(reference(family), TOKENS[row, None, start:])[0]
        np.testing.assert_allclose(found[row, start:], expected, atol=1e-4)


def test_mistakes_are_named_or_give_nan():
    model = tm.load(checkpoint("qwen2"))
    _, full = run(model, TOKENS, cache=tm.init_cache(model, 2, 20))
    assert np.isnan(run(model, TOKENS, cache=full)[0]).all()
    for call, named in (
        (lambda: model(TOKENS[:, :1], cache=full), "max_length"),
        (lambda: model(TOKENS[:1], cache=full), "batch_size"),
        (lambda: model(TOKENS, cache={}), "init_cache"),
        (lambda: model(TOKENS, np.zeros((2, 1, 20, 20))), "must be bool"),
        (lambda: model(inputs_embeds=np.zeros((2, 20, 3))), "inputs_embeds"),
        (lambda: model(), "Give tokens"),
        (lambda: tm.loss(model, inputs_embeds=np.zeros((2, 20, 64))), "labels"),
    ):
        with pytest.raises(tm.Error, match=named):
            call()


def test_a_modules_input_is_captured_and_the_loss_takes_edits():
    model, path, seen = tm.load(checkpoint("qwen2")), "layers.1.mlp.down_proj", []

    def halve(module, inputs):
        seen.append(inputs[0].detach())
        return inputs[0] / 2

    with reference("qwen2").model.get_submodule(path).register_forward_pre_hook(halve):
        expected = reference("qwen2")(torch.tensor(TOKENS), labels=torch.tensor(TOKENS)).loss.item()
    _, found = jax.jit(lambda model: tm.capture(model, [f"{path}.input", "layers.1.mlp.*"], TOKENS))(model)
    np.testing.assert_allclose(found[f"{path}.input"], seen[0], atol=1e-4)
    assert "layers.1.mlp.input" not in found
    edited = jax.jit(lambda model: tm.loss(model, TOKENS, edits={f"{path}.input": lambda x: x / 2}))(model)
    assert edited == pytest.approx(expected, abs=1e-5)
