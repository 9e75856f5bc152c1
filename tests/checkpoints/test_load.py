import gzip
import json
import os
import subprocess
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import qwix
import torch
from flax import nnx

from tests import families
from tests.checkpoints.folders import (
    config_of,
    differences,
    in_dtype,
    quantized,
    state_of,
    tensors_of,
    variant,
)
from tests.weight_mapping.hub_mock import downloaded, serving
from tpu_models.checkpoints.formats import huggingface
from tpu_models.checkpoints.formats.synthetic import Random
from tpu_models.checkpoints.load import load, open_model
from tpu_models.checkpoints.to_device import fill
from tpu_models.checkpoints.variables import count_parameters
from weight_mapping import arrays, safetensors
from weight_mapping.errors import CheckpointError, ConfigError

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


def without(*names):
    return lambda tensors: {name: tensor for name, tensor in tensors.items() if name not in names}


@pytest.mark.parametrize("family", families.FAMILIES)
def test_parameters_are_counted_as_transformers_counts_them(family):
    model = load(families.checkpoint(family), weights="abstract")
    assert count_parameters(model) == families.reference(family).num_parameters()


def test_quantized_parameters_count_as_dense_ones(tmp_path):
    model = load(quantized("qwen3", tmp_path, "gptq-4-act-order"))
    assert count_parameters(model) == families.reference("qwen3").num_parameters()


@pytest.mark.parametrize(
    ("stored", "asked", "expected"),
    [
        (torch.float32, "auto", "float32"),
        (torch.float16, "auto", "bfloat16"),
        (torch.bfloat16, "auto", "bfloat16"),
        (torch.bfloat16, jnp.float32, "float32"),
        (torch.float32, "float16", "float16"),
    ],
)
def test_the_dtype_follows_the_tensors_not_the_config(tmp_path, stored, asked, expected):
    weight = load(variant("qwen2", tmp_path, in_dtype(stored)), dtype=asked).embed_tokens.weight[...]
    assert weight.dtype == expected
    wanted = tensors_of(tmp_path)[EMBEDDING].to(getattr(torch, expected)).float()
    np.testing.assert_array_equal(np.asarray(weight, "f4"), wanted)


def test_a_router_bias_stays_in_float32(tmp_path):
    name, bias = "model.layers.1.mlp.gate.e_score_correction_bias", torch.tensor([8.0, 8.01] * 4)
    model = load(variant("deepseek", tmp_path, lambda tensors: tensors | {name: bias}), dtype="bfloat16")
    np.testing.assert_array_equal(
        model.layers[1].mlp.gate.e_score_correction_bias[...], bias.numpy(), strict=True
    )


@pytest.mark.parametrize("stored", [(EMBEDDING,), (EMBEDDING, HEAD), (HEAD,)])
def test_a_tied_model_loads_however_it_stores_the_shared_tensor(tmp_path, stored, caplog):
    def change(tensors):
        return without(EMBEDDING)(tensors) | {name: tensors[EMBEDDING].clone() for name in stored}

    model = load(variant("llama", tmp_path, change))
    assert model.lm_head is None and not caplog.records
    assert not differences(state_of(model), state_of(load(families.checkpoint("llama"))))


def test_a_tied_model_with_a_head_of_its_own_uses_it_and_warns(tmp_path, caplog):
    model = load(variant("qwen2", tmp_path, tie_word_embeddings=True))
    np.testing.assert_array_equal(model.lm_head.weight[...], tensors_of(tmp_path)[HEAD])
    assert "lm_head.weight differs from model.embed_tokens.weight" in caplog.text


def test_an_untied_model_with_no_head_is_refused(tmp_path):
    with pytest.raises(CheckpointError, match=r"1 missing:\s+lm_head.weight"):
        load(variant("llama", tmp_path, tie_word_embeddings=False))


def test_every_fault_is_found_before_anything_is_read(tmp_path, monkeypatch):
    def change(tensors):
        wrong = {"model.norm.weight": torch.ones(3), "model.extra": torch.ones(1)}
        return without("model.layers.1.mlp.experts.4.up_proj.weight")(tensors) | wrong

    monkeypatch.delattr(safetensors.FileTensor, "read")
    with pytest.raises(CheckpointError, match=r"(?s)experts\.4\.up_proj.*model\.extra.*is \[3\], not \[64\]"):
        load(variant("qwen3-moe", tmp_path, change))


def test_codes_with_no_quantization_config_are_not_taken_for_values(tmp_path):
    with pytest.raises(CheckpointError, match=r"stored as int8.*quantization_config"):
        load(variant("qwen2", tmp_path, lambda tensors: tensors | {HEAD: tensors[HEAD].to(torch.int8)}))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"dtype": "int8"}, "dtype must be auto"),
        ({"dtype": object()}, "dtype must be auto"),
        ({"weights": "zeros"}, "checkpoint, random or abstract"),
        ({"calibration": "text.txt"}, "give a quantization"),
    ],
)
def test_wrong_arguments(arguments, message):
    with pytest.raises(ConfigError, match=message):
        load(families.checkpoint("llama"), **arguments)


def test_random_and_abstract_weights_need_the_config_alone(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(config_of(families.checkpoint("gpt-oss"))))
    assert all(
        isinstance(x, jax.ShapeDtypeStruct) for x in jax.tree.leaves(load(tmp_path, weights="abstract"))
    )
    model = load(tmp_path, weights="random")
    assert not differences(state_of(model), state_of(load(tmp_path, weights="random")))
    assert (model.norm.weight[...] == 1).all()
    first, second = (np.asarray(layer.self_attn.q_proj.weight[...]) for layer in model.layers)
    assert first.std() == pytest.approx(0.02, rel=0.05)
    assert abs(np.corrcoef(first.ravel(), second.ravel())[0, 1]) < 0.1
    assert np.linalg.matrix_rank(first) == len(first)


@pytest.mark.parametrize("shape", [(), (9,), (7, 5), (3, 6, 4)])
def test_a_slice_of_random_weights_is_a_slice_of_the_whole(shape):
    tensor, rng = Random(shape, np.dtype(jnp.bfloat16), seed=2**32 - 5), np.random.default_rng(0)
    for _ in range(20):
        index = tuple(slice(*sorted(rng.integers(0, size + 1, 2).tolist())) for size in shape)
        np.testing.assert_array_equal(tensor.read(index), arrays.materialize(tensor)[index])


def test_random_weights_take_the_format_that_the_config_names(tmp_path):
    source = quantized("gpt-oss", tmp_path, "mxfp4", r".*experts\.(gate_up|down)_proj")
    kinds = [jax.tree.map(jax.typeof, nnx.state(load(source, weights=w))) for w in ("random", "checkpoint")]
    assert kinds[0] == kinds[1]
    assert isinstance(kinds[0]["layers"][0]["mlp"]["experts"]["up_proj"]["weight"].get_value(), qwix.QArray)


def test_a_cpu_adopts_what_was_read(monkeypatch):
    addresses, materialize = set(), arrays.materialize

    def watched(*arguments):
        addresses.add((result := materialize(*arguments)).ctypes.data)
        return result

    monkeypatch.setattr(arrays, "materialize", watched)
    assert {
        x.unsafe_buffer_pointer() for x in jax.tree.leaves(load(families.checkpoint("gpt-oss")))
    } == addresses


def test_fill_gives_each_weight_to_the_caller():
    model = fill(
        open_model(families.checkpoint("qwen2")),
        lambda owner, _, w: jnp.array(len(w.shape) * 10 + hasattr(owner, "bias")),
    )
    assert (model.lm_head.weight[...], model.norm.weight[...]) == (21, 10)


def test_a_hub_model_is_loaded_and_an_unknown_one_is_refused_before_its_download(tmp_path):
    files = {file.name: file.read_bytes() for file in families.checkpoint("qwen2").iterdir()}
    repos = {"org/known": files, "org/unknown": files | {"config.json": b'{"model_type": "mamba"}'}}
    with serving(repos, tmp_path) as server:
        with pytest.raises(ConfigError, match=r"Unknown architecture.*mamba.*Supported"):
            load("org/unknown")
        assert "model.safetensors" not in downloaded(server)
        assert not differences(state_of(load("org/known")), state_of(load(families.checkpoint("qwen2"))))
        server.requests.clear()
        load("org/known")
        assert not downloaded(server)


def test_two_loads_of_a_model_share_a_compilation():
    first, second = (load(families.checkpoint("llama")) for _ in range(2))
    assert first.origin.folder == families.checkpoint("llama")
    assert len({jax.tree.structure(first), jax.tree.structure(second)}) == 1


def test_the_91991_tensors_of_deepseek_r1_are_planned_in_15_seconds(published):
    folder = published / "deepseek-ai--DeepSeek-R1"
    listing = json.loads(gzip.decompress((folder / "tensors.json.gz").read_bytes()))
    stored = {n: arrays.Absent(tuple(t["shape"]), safetensors.DTYPES[t["dtype"]]) for n, t in listing.items()}
    start = time.process_time()
    opened = huggingface.read(config_of(folder), stored, "auto")
    assert time.process_time() - start < 15
    assert opened.ignored.keys() == {name for name in stored if name.startswith("model.layers.61.")}
    exported = huggingface.export(opened)[1]
    assert {n: (t.shape, t.dtype) for n, t in exported.items()} == {
        n: (t.shape, t.dtype) for n, t in stored.items()
    }


@pytest.mark.parametrize("name", ["openai--gpt-oss-20b", "Qwen--Qwen3-4B"])
def test_the_rules_give_exactly_the_published_names(published, name):
    index = json.loads((published / name / "model.safetensors.index.json").read_text())
    tensors = huggingface.export(open_model(published / name, weights="abstract"))[1]
    assert tensors.keys() == index["weight_map"].keys()


ON_EIGHT_DEVICES = """
import sys
import jax
from tests.checkpoints.folders import differences, state_of
from tpu_models.checkpoints.load import load
from tpu_models.checkpoints.save import save
from weight_mapping.safetensors import FileTensor

source, saved = sys.argv[1:]
reads, read = [], FileTensor.read
FileTensor.read = lambda self, index: reads.append((part := read(self, index)).nbytes) or part
load(source)
alone, _ = sum(reads), reads.clear()
load(source, mesh={"data": 2, "expert": 4})
assert sum(reads) == alone, "every byte is read once"

for number, recipe in enumerate([None, "int4:g16", "int8-w8a8"]):
    expected = state_of(load(source, quantization=recipe))
    model = load(source, quantization=recipe, mesh={"expert": 2, "model": 4})
    assert not differences(state_of(model), expected)
    save(model, f"{saved}/{number}")
    model = load(f"{saved}/{number}", mesh={"expert": 4, "model": 2})
    assert not differences(state_of(model), expected)
    codes = jax.tree.leaves(model.layers[11].mlp.experts.up_proj.weight)[0]
    assert codes.addressable_shards[0].data.shape == (1, 64, 32)
"""


@pytest.mark.slow
def test_twelve_layers_are_sharded_saved_and_restored_on_other_meshes(tmp_path):
    kind, settings = families.FAMILIES["deepseek"]
    families.make_reference(kind, settings | {"num_hidden_layers": 12}).save_pretrained(tmp_path / "source")
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "8", "JAX_PLATFORMS": "cpu"}
    command = [sys.executable, "-c", ON_EIGHT_DEVICES, tmp_path / "source", tmp_path]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
