"""The loss and its gradients against PyTorch, and training with optax and Qwix."""

import copy
import json
import os
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import peft
import pytest
import qwix
import torch
from flax import nnx

import tpu_models as tm
from tests.families import THOROUGH, checkpoint, log_softmax, random_tokens, reference, reference_logits
from tests.vision import tiny
from tests.vision.processors import INPUTS
from tpu_models.layers import CausalLM

TOKENS = random_tokens(3, 47)  # Three chunks, of which the last is short.
BATCH = jax.ShapeDtypeStruct((32, 256), np.int32)
loss_and_gradient = jax.jit(nnx.value_and_grad(lambda model, inputs: tm.loss(model, **inputs, remat=True)))


def check_gradients(source, twin, inputs, folder):
    """torch's gradients are saved as a checkpoint, so that the weight rules line them up with ours."""
    expected = twin(**{key: torch.tensor(x) for key, x in inputs.items()}, use_cache=False).loss
    expected.backward()
    for parameter in twin.parameters():
        parameter.data = parameter.grad
    twin.save_pretrained(folder)
    value, ours = loss_and_gradient(tm.load(source), inputs)
    assert value == pytest.approx(expected.item(), rel=1e-5)
    theirs = nnx.state(tm.load(folder), nnx.Param)
    for (path, got), (_, want) in zip(*map(nnx.to_flat_state, (ours, theirs)), strict=True):
        # A bias on keys that are not rotated has no effect, and its gradient is rounding alone.
        error, size = np.abs(got[...] - want[...]).max(), max(np.abs(want[...]).max(), 1e-5)
        assert error <= 1e-4 * size, path


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name == "llama" else pytest.mark.slow) for name in THOROUGH]
)
def test_the_loss_and_its_gradients_equal_transformers(name, tmp_path):
    labels = np.where(random_tokens(3, 47, seed=1) < 40, -100, random_tokens(3, 47, seed=2))
    inputs = {"input_ids": TOKENS, "labels": labels}
    check_gradients(checkpoint(name), copy.deepcopy(reference(name)), inputs, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen", "llama4"])
def test_gradients_with_images_equal_transformers(name, tmp_path):
    inputs = INPUTS[name]([f"a{tiny.IMAGE[name]}bcd"], [tiny.picture(57, 43)])
    inputs["labels"] = inputs["input_ids"]
    check_gradients(tiny.checkpoint(name), tiny.make_reference(name), inputs, tmp_path)


@pytest.mark.parametrize("layout", ["segments", "positions", "left padding"])
def test_each_sequence_is_scored_as_if_alone(layout):
    sequences = [random_tokens(n, seed=n) for n in (9, 1, 20, 11, 19)]
    batch = tm.pack(sequences, 30)
    places = [batch["segment_ids"] == n for n in range(5)]
    if layout == "positions":
        batch = {"input_ids": batch["input_ids"], "position_ids": sum(p * (p.cumsum(1) - 1) for p in places)}
    elif layout == "left padding":
        mask = np.arange(20)[::-1] < [[len(each)] for each in sequences]
        batch = {"input_ids": np.zeros((5, 20), int), "attention_mask": mask}
        batch["input_ids"][mask] = np.concatenate(sequences)
        places = [mask & (np.arange(5) == n)[:, None] for n in range(5)]
    scores, loss = jax.jit(lambda m: (tm.log_probs(m, **batch, temperature=0.5), tm.loss(m, **batch)))(
        tm.load(checkpoint("qwen2"))
    )
    plain = []
    for tokens, place in zip(sequences, places, strict=True):
        logits, following = (
            reference_logits(reference("qwen2"), [tokens])[0],
            (range(len(tokens) - 1), tokens[1:]),
        )
        np.testing.assert_allclose(scores[place], [0, *log_softmax(logits * 2)[following]], atol=1e-4)
        plain += list(log_softmax(logits)[following])
    assert loss == pytest.approx(-np.mean(plain), rel=1e-5)


def test_an_architecture_with_its_own_head_is_scored_by_it():
    class Capped(CausalLM):
        def logits(self, x):
            return jnp.tanh(super().logits(x))

    model = tm.load(checkpoint("llama"))
    model.__class__ = Capped
    expected = log_softmax(np.tanh(reference_logits(reference("llama"), TOKENS)))[:, :-1]
    expected = np.take_along_axis(expected, TOKENS[:, 1:, None], -1)[..., 0]
    np.testing.assert_allclose(jax.jit(lambda x: tm.log_probs(model, x))(TOKENS)[:, 1:], expected, atol=1e-4)


@pytest.mark.parametrize("seed", range(20))
def test_packing_keeps_every_sequence_whole_and_wastes_under_half(seed):
    rng = np.random.default_rng(seed)
    sequences = [rng.integers(0, 99, rng.integers(1, 17)) for _ in range(rng.integers(1, 40))]
    batch = tm.pack(sequences, 16, labels=[each + 1 for each in sequences])
    for number, tokens in enumerate(sequences):
        rows, columns = np.nonzero(batch["segment_ids"] == number)
        assert len(set(rows)) == 1 and (np.diff(columns) == 1).all()
        assert batch["input_ids"][rows, columns].tolist() == tokens.tolist()
        assert batch["labels"][rows, columns].tolist() == (tokens + 1).tolist()
    assert batch["attention_mask"].sum() == sum(map(len, sequences)) == (batch["labels"] != -100).sum()
    assert (batch["attention_mask"].sum(1) <= 8).sum() <= 1


def abstract(folder, **config):
    (folder / "config.json").write_text(json.dumps(reference("llama").config.to_dict() | config))
    return tm.load(folder, weights="abstract")


@pytest.mark.parametrize("trained", [nnx.Param, pytest.param(nnx.LoRAParam, marks=pytest.mark.slow)])
def test_the_gradient_never_holds_all_the_logits(trained, tmp_path):
    def scratch(function):
        gradient = jax.jit(nnx.grad(function, argnums=nnx.DiffState(0, trained)))
        return gradient.lower(model, BATCH).compile().memory_analysis().temp_size_in_bytes

    model, logits = abstract(tmp_path, vocab_size=50_000, num_hidden_layers=1), 32 * 256 * 50_000 * 4
    tm.add_lora(model, targets=["down_proj"])
    assert (
        scratch(tm.loss) < logits / 2 < logits < scratch(lambda m, x: jax.nn.logsumexp(m(x), axis=-1).mean())
    )


@pytest.mark.slow
def test_attention_in_tiles_equals_transformers(tmp_path):
    check_gradients(
        checkpoint("qwen2"),
        copy.deepcopy(reference("qwen2")),
        dict.fromkeys(("input_ids", "labels"), random_tokens(2, 515)),
        tmp_path,
    )


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(1, 600), (2, 64)])
def test_bfloat16_gradients_follow_those_in_float32(shape, tmp_path):
    """At a real width, where XLA's CPU runtime has bfloat16 matmuls in some layouts only."""
    heads = {"num_attention_heads": 9, "num_key_value_heads": 3, "head_dim": 64}
    abstract(tmp_path, hidden_size=576, num_hidden_layers=1, **heads)
    narrow = tm.load(tmp_path, weights="random", dtype="bfloat16")
    tm.add_lora(narrow)
    wide = jax.tree.map(lambda x: x.astype("f"), narrow)
    wide.embed_tokens.dtype = np.dtype("f")
    found = (loss_and_gradient(model, {"input_ids": random_tokens(*shape)}) for model in (narrow, wide))
    for got, want in zip(*map(jax.tree.leaves, found), strict=True):
        assert np.linalg.norm(np.ravel(got.astype("f") - want)) <= 0.05 * np.linalg.norm(np.ravel(want))


def test_a_rematerialized_layer_keeps_only_its_input(tmp_path):
    def kept(layers, remat):
        model = abstract(tmp_path, num_hidden_layers=layers)
        pull = jax.eval_shape(lambda m, x: jax.vjp(lambda m: tm.loss(m, x, remat=remat), m)[1], model, BATCH)
        return sum(each.size for each in jax.tree.leaves(pull) if each.shape[:1] == (32,))

    stream = 32 * 256 * 64
    assert kept(3, True) - kept(2, True) < 1.1 * stream < (kept(3, False) - kept(2, False)) / 10


def test_gradients_of_adapters_equal_those_of_peft(tmp_path):
    """The head is frozen here, which the loss differentiates in another way."""
    config = peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False, lora_alpha=20)
    theirs = peft.get_peft_model(copy.deepcopy(reference("llama")), config)
    theirs.save_pretrained(tmp_path)
    weights = np.random.default_rng(0).normal(size=TOKENS.shape).astype("f")
    scores = (theirs(torch.tensor(TOKENS)).logits / 2).log_softmax(-1)[:, :-1]
    (
        scores.gather(-1, torch.tensor(TOKENS[:, 1:, None]))[..., 0] * torch.tensor(weights[:, 1:])
    ).sum().backward()
    tm.load_lora(model := tm.load(checkpoint("llama")), tmp_path)
    reward = lambda model: (tm.log_probs(model, TOKENS, temperature=2) * weights).sum()  # noqa: E731
    ours = jax.jit(nnx.grad(reward, argnums=nnx.DiffState(0, nnx.LoRAParam)))(model)
    wanted = [each.grad for each in theirs.parameters() if each.requires_grad]
    for got, want in zip(jax.tree.leaves(ours), wanted, strict=True):
        np.testing.assert_allclose(got, want, atol=1e-4 * want.abs().max().item())


@pytest.mark.slow
def test_adapters_learn_on_quantized_weights_which_stay_as_they_are():
    model = tm.load(checkpoint("qwen3-moe"), dtype="bfloat16", quantization="int4-w4a8:g32")
    tm.add_lora(model, targets=["q_proj", "o_proj", "lm_head"])
    optimizer, traces = nnx.Optimizer(model, optax.adam(2e-2), wrt=nnx.LoRAParam), []
    base = jax.tree.map(np.array, nnx.state(model, nnx.Not(nnx.LoRAParam)))

    @nnx.jit
    def step(model, optimizer):
        traces.append(None)
        value, gradient = nnx.value_and_grad(tm.loss, argnums=nnx.DiffState(0, nnx.LoRAParam))(model, TOKENS)
        optimizer.update(model, gradient)
        return value

    losses = [step(model, optimizer) for _ in range(20)]
    assert losses[-1] < losses[0] / 2 and len(traces) == 1
    jax.tree.map(np.testing.assert_array_equal, base, nnx.state(model, nnx.Not(nnx.LoRAParam)))


@pytest.mark.parametrize("name", ["llama", pytest.param("gpt-oss", marks=pytest.mark.slow)])
def test_quantization_aware_training_is_training_at_the_rounded_weights(name):
    """Qwix's backward pass uses the unrounded weights, so gradients agree in direction only."""
    model, rounded, inputs = tm.load(checkpoint(name)), tm.load(checkpoint(name)), {"input_ids": TOKENS}
    rule = qwix.QtRule(module_path=".*(_proj|lm_head)", weight_qtype="int4")
    aware = qwix.quantize_model(model, qwix.QtProvider([rule]), TOKENS, skip_nnx_init=True)
    for path, layer in nnx.iter_modules(rounded):
        if path and str(path[-1]).endswith(("_proj", "lm_head")):
            weight = layer.weight[...]
            channels = [0] if weight.ndim == 2 else [0, 2]
            layer.weight[...] = qwix.dequantize(qwix.quantize(weight, "int4", channelwise_axes=channels))
    found, expected, plain = (loss_and_gradient(each, inputs) for each in (aware, rounded, model))
    assert abs(plain[0] - expected[0]) > 1e-3
    assert found[0] == pytest.approx(float(expected[0]), abs=1e-5)
    for got, want in zip(jax.tree.leaves(found[1]), jax.tree.leaves(expected[1]), strict=True):
        assert np.vdot(got, want) > 0.9 * np.linalg.norm(got) * np.linalg.norm(want)


@pytest.mark.slow
def test_qwix_rounds_activations_and_the_tied_head_and_leaves_other_models_alone():
    model, tokens = tm.load(checkpoint("llama")), TOKENS[:2, :21]
    rule = qwix.QtRule(weight_qtype="int8", act_qtype="int4")
    aware = qwix.quantize_model(model, qwix.QtProvider([rule]), tokens)
    logits, expected = aware(tokens), reference_logits(reference("llama"), tokens)
    assert np.abs(logits - expected).max() > 0.1
    np.testing.assert_allclose(model(tokens), expected, atol=1e-4)
    scores = np.take_along_axis(log_softmax(logits)[:, :-1], tokens[:, 1:, None], -1)[..., 0]
    assert np.median(np.abs(tm.log_probs(aware, tokens)[:, 1:] - scores)) < 1e-5


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: tm.loss(model, TOKENS, labels=TOKENS[:, 1:]), "like the tokens"),
        (lambda model: tm.loss(model, TOKENS, labels=TOKENS * 0 - 1), "Label -1"),
        (lambda model: tm.loss(model, TOKENS, lables=TOKENS), "no `lables`"),
        (lambda model: tm.log_probs(model, TOKENS, temperature=0), "temperature"),
        (lambda model: tm.loss("a name", TOKENS), "not a str"),
        (lambda model: tm.pack([[1, 2], [1, 2, 3]], 2), "Sequence 1"),
        (lambda model: tm.pack([[1, 2]], 2, labels=[[1]]), "a label for each"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(tm.Error, match=message):
        jax.eval_shape(call, tm.load(checkpoint("llama"), weights="abstract"))


def test_traced_labels_out_of_range_give_nan_and_no_labels_give_zero():
    model, loss = tm.load(checkpoint("llama")), jax.jit(lambda m, labels: tm.loss(m, TOKENS, labels=labels))
    assert jnp.isnan(loss(model, TOKENS + 100)) and loss(model, TOKENS * 0 - 100) == 0


def test_rules_that_experts_cannot_follow_are_refused():
    provider = qwix.QtProvider([qwix.QtRule(weight_qtype="int8", bwd_qtype="int8", op_names=("ragged_dot",))])
    with pytest.raises(tm.Error, match="bwd_qtype"):
        model = tm.load(checkpoint("gpt-oss"), weights="abstract")
        jax.eval_shape(lambda model: qwix.quantize_model(model, provider, TOKENS)(TOKENS), model)


@pytest.mark.slow
@pytest.mark.skipif(jax.default_backend() != "cpu", reason="simulated devices are CPUs")
def test_research_on_a_mesh():
    command = [sys.executable, "-m", "pytest", "-q", Path(__file__).with_name("on_a_mesh.py")]
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "8"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr[-2000:]
