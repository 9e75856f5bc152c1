"""Sharded equals unsharded. test_training.py runs these in a process with eight simulated devices."""

import jax
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import PartitionSpec as P

import tpu_models as tm
from tests.recorded import TOKENS, recorded

MESH = {"data": 2, "expert": 2, "model": 2}


def trained(name, **loading):
    model = tm.load(recorded(name)[0], dtype="float32", **loading)
    tm.add_lora(model, targets=["q_proj", "o_proj"])
    optimizer = nnx.Optimizer(model, optax.sgd(0.5, momentum=0.9), wrt=nnx.LoRAParam)

    @nnx.jit
    def step(model, optimizer):
        gradient = nnx.value_and_grad(tm.loss, argnums=nnx.DiffState(0, nnx.LoRAParam))
        loss, change = gradient(model, TOKENS, remat=True)
        optimizer.update(model, change)
        return loss

    return model, [step(model, optimizer) for _ in range(3)]


@pytest.mark.parametrize(("name", "fsdp"), [("qwen3-moe+gptq", False), ("llama", True)])
def test_adapters_train_save_and_merge_as_on_one_device(name, fsdp, tmp_path):
    (model, losses), (alone, expected) = trained(name, mesh=MESH, fsdp=fsdp), trained(name, mesh={"model": 1})
    np.testing.assert_allclose(losses, expected, rtol=1e-5)
    assert losses[2] < losses[0]
    tm.save_lora(model, tmp_path)
    tm.load_lora(model, tmp_path)
    layer = model.layers[0].self_attn.q_proj
    assert layer.lora.b[...].sharding.spec == P("model", None)
    assert "on a mesh of data=2, expert=2, model=2" in str(model)
    tm.merge_lora(model)
    assert layer.weight[...].sharding.spec[0] == "model"
    forward = jax.jit(lambda model: model(TOKENS))
    np.testing.assert_allclose(forward(model), forward(alone), atol=1e-4)


@pytest.mark.parametrize("pattern", ["**.weights", "**.experts.up_proj"])
def test_probes_see_what_they_see_on_one_device(pattern):
    look = jax.jit(lambda model: tm.capture(model, pattern, TOKENS, edits={"**.chosen": lambda x: 5 - x}))
    found, expected = (look(tm.load(recorded("qwen3-moe")[0], mesh=mesh)) for mesh in (MESH, {"model": 1}))
    for got, want in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(got, want, atol=1e-4)


def test_a_trainer_resumes_on_a_mesh_to_the_losses_of_one_device(tmp_path):
    def train(steps, folder, **loading):
        model = tm.load(recorded("llama")[0], dtype="float32", **loading)
        rows = [{"prompt": [n, 1], "chosen": [2] * n, "rejected": [3, n]} for n in range(1, 6)]
        run = tm.dpo(model, rows, max_steps=steps, learning_rate=1e-3, output_dir=folder)
        return model, [entry["loss"] for entry in run.history]

    train(2, tmp_path, mesh={"model": 1})
    model, losses = train(4, tmp_path, mesh=MESH, fsdp=True)
    np.testing.assert_allclose(losses, train(4, None, mesh={"model": 1})[1], rtol=1e-4)
    assert losses[3] < losses[2] < losses[0]
    assert not model.layers[0].mlp.up_proj.weight[...].sharding.is_fully_replicated
