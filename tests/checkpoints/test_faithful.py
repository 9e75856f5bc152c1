"""An edited model is saved as it is, or refused."""

import dataclasses

import jax
import numpy as np
import pytest
import qwix
import transformers
from flax import nnx

import tpu_models as tm
from quantization.tensor import Activations
from tests.checkpoints.folders import differences, state_of, variant
from tests.families import checkpoint, random_tokens, reference_logits
from tpu_models import models
from tpu_models.layers import RMSNorm, Sliding
from tpu_models.models import llama

TOKENS = random_tokens(1, 20)


class OtherNorm(RMSNorm):
    pass


def reverse(model):
    model.layers = nnx.List(list(model.layers)[::-1])


@pytest.mark.parametrize("family", ["qwen2", "gpt-oss"])
def test_reordered_window_and_full_layers_are_saved_as_they_are(family, tmp_path):
    reverse(model := tm.load(checkpoint(family)))
    tm.save(model, tmp_path, "safetensors")
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, attn_implementation="eager")
    np.testing.assert_allclose(
        jax.jit(lambda m: m(TOKENS))(model), reference_logits(theirs, TOKENS), atol=1e-4
    )
    assert tm.load(tmp_path).cache_specs == model.cache_specs


@pytest.mark.parametrize(
    ("family", "path", "name", "change", "message"),
    [
        (
            "qwen2",
            "layers.1.self_attn",
            "rope",
            {"rope_theta": 7.0},
            r"1\.self_attn\.rope\.rope_theta is 7.0, not 100",
        ),
        ("qwen2", "layers.1.self_attn", "cache", {"reach": Sliding(3)}, r"reach\.size is 3, not 7"),
        ("llama", "layers.1.self_attn", "cache", {"reach": Sliding(3)}, "reach is Sliding"),
        ("llama", "", "config", {"max_position_embeddings": 9}, "max_position_embeddings is 9"),
        ("deepseek", "layers.1.mlp", "config", {"num_experts_per_tok": 1}, "num_experts_per_tok is 1"),
        ("qwen3-moe", "layers.1.mlp", "top_k", 1, "top_k is 1"),
        ("llama", "norm", "eps", 0.5, r"norm\.eps is 0.5"),
        ("llama", "layers.0.mlp", "activation", "relu", "activation is 'relu'"),
        ("llama", "norm", "__class__", OtherNorm, "norm is a OtherNorm"),
        ("llama", "layers.0.self_attn", "position", lambda q, k, _: (q, k), "position is"),
        ("llama", "layers.0.self_attn", "q_norm", abs, "q_norm is"),
        ("llama", "layers.0.mlp.up_proj", "activations", Activations("int8"), "activations is"),
    ],
)
def test_an_edit_that_the_config_cannot_express_is_refused(family, path, name, change, message, tmp_path):
    model = tm.load(checkpoint(family))
    (module,) = (each for at, each in nnx.iter_modules(model) if ".".join(map(str, at)) == path)
    setattr(
        module, name, dataclasses.replace(getattr(module, name), **change) if type(change) is dict else change
    )
    with pytest.raises(tm.Error, match=message):
        tm.save(model, tmp_path / "saved")
    assert not (tmp_path / "saved").exists()


def test_what_changes_no_result_is_no_obstacle(tmp_path, monkeypatch):
    def build(config, init):
        model = llama.build(config, init)
        model.norm.made_anew = lambda x: x
        return model

    monkeypatch.setattr(models, "_KNOWN", [dataclasses.replace(llama.LLAMA, build=build)])
    model = tm.load(variant("llama", tmp_path / "source"))
    model.note = "mine"
    rule = qwix.QtRule(module_path=".*up_proj", weight_qtype="int8")
    tm.save(qwix.quantize_model(model, qwix.QtProvider([rule]), TOKENS), tmp_path / "saved")
    assert not differences(state_of(tm.load(tmp_path / "saved")), state_of(model))
