"""Captures and interventions against transformers with hooks, or with weights of the same effect."""

import contextlib
import copy
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import nnx

import tpu_models as tm
from tests.families import THOROUGH, checkpoint, random_tokens, reference, reference_logits
from tests.vision import tiny
from tests.vision.processors import INPUTS

TOKENS = random_tokens(2, 14)


@contextlib.contextmanager
def hooked(module, hook):
    with module.register_forward_hook(hook):
        yield


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name == "gpt-oss" else pytest.mark.slow) for name in THOROUGH]
)
def test_streams_and_attention_weights_equal_transformers(name):
    mask = np.arange(14) >= np.array([[0], [3]])
    logits, seen = jax.jit(lambda model: tm.capture(model, "**", TOKENS, attention_mask=mask, remat=True))(
        tm.load(checkpoint(name))
    )
    streams, weights = [], []
    with torch.no_grad(), contextlib.ExitStack() as hooks:
        for layer in reference(name).model.layers:
            hooks.enter_context(hooked(layer, lambda _, __, y: streams.append(y)))
            hooks.enter_context(hooked(layer.self_attn, lambda _, __, y: weights.append(y[1])))
        expected = reference_logits(reference(name), TOKENS, attention_mask=mask)
    np.testing.assert_allclose(logits[mask], expected[mask], atol=1e-4)
    for n, (stream, weight) in enumerate(zip(streams, weights, strict=True)):
        np.testing.assert_allclose(seen[f"layers.{n}"][mask], stream[mask], atol=1e-4)
        ours = seen[f"layers.{n}.self_attn.weights"]
        np.testing.assert_allclose(ours.swapaxes(1, 2)[mask], weight.swapaxes(1, 2)[mask], atol=1e-5)


@pytest.mark.parametrize("remat", [False, True])
def test_gradients_through_an_edit_and_a_capture_equal_those_of_torch_hooks(remat):
    def ours(vector, model):
        edits = {"layers.0.mlp": lambda x: x + vector}
        logits, seen = tm.capture(model, ["layers.1.self_attn.q_proj"], TOKENS, edits=edits, remat=remat)
        return jnp.mean(logits**2) + jnp.mean(seen["layers.1.self_attn.q_proj"] ** 2)

    twin, vector, queries = copy.deepcopy(reference("llama")), torch.linspace(-1, 1, 64).requires_grad_(), []
    twin.model.layers[0].mlp.register_forward_hook(lambda _, __, y: y + vector)
    twin.model.layers[1].self_attn.q_proj.register_forward_hook(lambda _, __, y: queries.append(y))
    (twin(torch.tensor(TOKENS)).logits.square().mean() + queries[0].square().mean()).backward()
    with jax.checking_leaks():
        found = jax.jit(jax.grad(ours))(vector.detach().numpy(), tm.load(checkpoint("llama")))
    np.testing.assert_allclose(found, vector.grad, atol=1e-4 * vector.grad.abs().max().item())


def test_a_silenced_head_is_a_head_with_no_output_and_the_model_stays_as_it_was():
    model, twin = tm.load(checkpoint("llama")), copy.deepcopy(reference("llama"))
    before = jax.tree.structure(model)
    twin.model.layers[1].self_attn.o_proj.weight.data[:, 48:72] = 0
    silenced = tm.intervene(model, {"layers.1.self_attn.weights": lambda w: w.at[:, 2].set(0)}, TOKENS)
    np.testing.assert_allclose(silenced, reference_logits(twin, TOKENS), atol=1e-4)
    assert jax.tree.structure(model) == before
    np.testing.assert_allclose(model(TOKENS), reference_logits(reference("llama"), TOKENS), atol=1e-4)


def test_expert_choices_are_those_of_transformers_and_can_be_replaced():
    twin, routed = copy.deepcopy(reference("qwen3-moe")), []

    def reroute(_, inputs):
        x, chosen, weights = inputs
        routed.extend([chosen, weights])
        return x, (chosen + 1) % 6, weights * torch.tensor([1, 0])

    twin.model.layers[1].mlp.experts.register_forward_pre_hook(reroute)
    expected = reference_logits(twin, TOKENS)
    edits = {"**.chosen": lambda chosen: ((chosen + 1) % 6).at[..., 1].set(-1)}
    logits, seen = jax.jit(lambda model: tm.capture(model, "layers.*.mlp.experts.*", TOKENS, edits=edits))(
        tm.load(checkpoint("qwen3-moe"))
    )
    np.testing.assert_array_equal(
        seen["layers.1.mlp.experts.chosen"][..., 0].ravel(), (routed[0][:, 0] + 1) % 6
    )
    np.testing.assert_allclose(seen["layers.1.mlp.experts.weights"].reshape(-1, 2), routed[1], atol=1e-5)
    np.testing.assert_allclose(logits, expected, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "path", "prefix"),
    [
        ("qwen", "visual.blocks.0.attn", "model."),
        ("llama4", "vision_model.model.layers.1.self_attn", ""),
        ("smolvlm", "vision_model.encoder.layers.1.self_attn", "model."),
    ],
)
def test_towers_can_be_captured_with_their_attention_weights(name, path, prefix):
    model, outputs = tm.load(tiny.checkpoint(name)), []
    inputs = INPUTS[name]([tiny.IMAGE[name]], [tiny.picture(40, 32)])
    logits, seen = jax.jit(lambda m: tm.capture(m, [path, f"{path}.weights"], **inputs, remat=True))(model)
    with hooked(tiny.reference(name).get_submodule(prefix + path), lambda _, __, y: outputs.append(y)):
        np.testing.assert_allclose(logits, tiny.reference_logits(name, inputs), atol=1e-4)
    np.testing.assert_allclose(seen[path], outputs[0] if name == "qwen" else outputs[0][0], atol=1e-4)
    assert seen[f"{path}.weights"].ndim == (3 if name == "qwen" else 4)
    np.testing.assert_allclose(seen[f"{path}.weights"].sum(-1), 1, atol=1e-5)
    with pytest.raises(tm.Error, match="needs pixels"):
        jax.eval_shape(lambda: tm.intervene(model, {path: 0}, TOKENS))


class Twice(nnx.Module):
    """A user's own module, with state, that calls another twice."""

    def __init__(self, inner):
        self.inner, self.calls = inner, nnx.Variable(jnp.zeros(()))

    def __call__(self, x, live):
        self.calls[...] += 1
        self.sow(nnx.Intermediate, "input", x)
        return self.inner(self.inner(x))


@pytest.mark.parametrize("remat", [False, True])
def test_a_users_own_module_can_be_captured_and_keeps_its_state(remat):
    @jax.jit
    def run(model):
        seen = tm.capture(model, ["layers.0.mlp", "**.inner"], TOKENS, remat=remat)[1]
        model(TOKENS, remat=remat)
        return seen, model.layers[0].mlp.calls[...], model.layers[0].mlp.input.get_value()

    model = tm.load(checkpoint("llama"))
    model.layers[0].mlp = Twice(inner := model.layers[0].mlp)
    seen, calls, (sown,) = run(model)
    first, second = seen["layers.0.mlp.inner"]
    assert calls == 1
    np.testing.assert_allclose(first, inner(sown), atol=1e-5)
    np.testing.assert_array_equal(second, seen["layers.0.mlp"])


@pytest.mark.parametrize(
    ("pattern", "count"),
    [("layers.*", 2), ("layers.[1-9].mlp", 1), ("**.[qk]_proj", 4), ("layers.0.mlp.**", 4), ("*", 2)],
)
def test_a_star_is_one_part_of_a_path(pattern, count):
    model = tm.load(checkpoint("llama"), weights="abstract")
    assert len(jax.eval_shape(lambda model: tm.capture(model, pattern, TOKENS), model)[1]) == count


@pytest.mark.parametrize(
    ("edits", "message"),
    [
        ({"layers.*.mpl": 0}, r"Near names: layers\.\*\.mlp,"),
        ({"model.layers.0.self_attn": 0}, r"Near names: layers\.\*\.self_attn,"),
        ({"layers.7": 0}, r"layers\.1\b"),
        ({"layers.0": lambda x: None}, "NoneType"),
        ({"layers.0": np.ones(3)}, r"gives \[3\].*\[2, 14, 64\]"),
        ({3: 0}, "pattern is a string"),
        (["layers.0"], "dict"),
    ],
)
def test_mistakes_are_named(edits, message):
    model = tm.load(checkpoint("llama"), weights="abstract")
    with pytest.raises(tm.Error, match=message):
        jax.eval_shape(lambda model: tm.intervene(model, edits, TOKENS), model)


def test_a_model_shows_as_a_table_with_like_layers_folded():
    model = tm.load(checkpoint("deepseek"), weights="abstract", quantization="int4-w4a8:g32")
    tm.add_lora(model, rank=2, targets=["o_proj"])
    setattr(model, "<b>", nnx.Param(jnp.ones(5)))
    rows = {line.split()[0]: " ".join(line.split()[1:]) for line in str(model).splitlines()}
    # 12,288 codes of half a byte, and a scale of two bytes for each 32.
    assert (
        rows["layers.0-1.self_attn.o_proj.weight"]
        == "64 x 96 int4, scale per 32, int8 inputs - 12,288 6.8 KiB"
    )
    assert rows["layers.1.mlp.experts.up_proj.weight"].startswith("8 x 64 x 32 ")
    assert rows["CausalLM:"].startswith(f"{reference('deepseek').num_parameters() + 640 + 5:,} parameters")
    assert "640 parameters in adapters" in rows["CausalLM:"]
    assert "&lt;b&gt;" in model._repr_html_() and model._repr_html_().count("<tr>") == len(rows) - 1


def test_a_profile_shows_each_layer_by_name():
    model = tm.load(checkpoint("llama"), weights="abstract")
    text = jax.jit(lambda model: model(TOKENS)).lower(model).compile().as_text()
    for scope in (r"layers\.0\S*/self_attn/", r"layers\.1\S*/mlp/", "/lm_head/"):
        assert re.search(scope, text), scope
