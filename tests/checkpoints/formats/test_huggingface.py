"""Folders as transformers and quantizers write them."""

import json

import numpy as np
import pytest
import torch
import transformers

import tpu_models as tm
from tests import families
from tests.checkpoints.folders import bits_of, differences, quantized, state_of, tensors_of, variant
from tpu_models.checkpoints.convert import convert

TOKENS = families.random_tokens(1, 9)


def pickle(folder, tensors, shards):
    (folder / "model.safetensors").unlink()
    if shards == 1:
        return torch.save(tensors, folder / "pytorch_model.bin")
    files = {
        name: f"pytorch_model-0000{n % shards + 1}-of-0000{shards}.bin" for n, name in enumerate(tensors)
    }
    for file in set(files.values()):
        torch.save({name: tensors[name] for name in files if files[name] == file}, folder / file)
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))


@pytest.mark.parametrize(("family", "shards"), [("llama", 1), ("qwen3-moe", 3)])
def test_pickled_weights_give_the_logits_of_transformers(family, shards, tmp_path):
    pickle(variant(family, tmp_path), families.reference(family).state_dict(), shards)
    expected = families.reference_logits(families.reference(family), TOKENS)
    np.testing.assert_allclose(tm.load(tmp_path)(TOKENS), expected, atol=1e-4)


def test_pickled_fp8_converts_bit_for_bit(tmp_path):
    source = quantized("qwen3", tmp_path / "source", "fp8-ue8m0")
    expected = bits_of(source)
    pickle(source, {name: tensor.clone() for name, tensor in tensors_of(source).items()}, 1)
    convert(source, tmp_path / "out", format="safetensors")
    assert not differences(bits_of(tmp_path / "out"), expected)


def with_biases(value):
    def change(tensors):
        names = [name for name in tensors if name.endswith("_proj.weight")]
        return {
            n.replace(".weight", ".bias"): torch.full(tensors[n].shape[:1], value) for n in names
        } | tensors

    return change


@pytest.mark.parametrize(("family", "format"), [("qwen2", "gptq-4"), ("qwen3-moe", "awq")])
def test_biases_of_zero_are_accepted_where_the_model_has_none(family, format, tmp_path):
    source = quantized(family, tmp_path / "zero", format, before=with_biases(0.0))
    plain = quantized(family, tmp_path / "plain", format)
    assert not differences(state_of(tm.load(source)), state_of(tm.load(plain)))
    convert(source, tmp_path / "out", format="safetensors")
    assert not differences(bits_of(tmp_path / "out"), bits_of(source))
    with pytest.raises(tm.Error, match=r"_proj\.bias is not zero"):
        tm.load(quantized(family, tmp_path / "other", format, before=with_biases(0.5)))


@pytest.mark.parametrize("family", ["qwen3", "qwen3-moe"])
@pytest.mark.parametrize("block", [None, (16, 32)])
@pytest.mark.parametrize("scales", ["float", "ue8m0"])
def test_fp8_that_transformers_quantized_equals_what_it_decodes(family, block, scales, tmp_path):
    from transformers.integrations.finegrained_fp8 import Fp8Quantize

    settings = transformers.FineGrainedFP8Config(
        activation_scheme="static", weight_block_size=block, scale_fmt=scales
    )
    quantizer = Fp8Quantize(type("Quantizer", (), {"quantization_config": settings}))
    decoded = {}

    def change(tensors):
        for name in [name for name in tensors if name.endswith("_proj.weight")]:
            tensors |= quantizer.convert({name: [tensors[name]]})
            tensors[name.replace(".weight", ".activation_scale")] = torch.tensor(0.5)
            scale = tensors[name + "_scale_inv"].float()
            tile = torch.ones(block or tensors[name].shape)
            decoded[name] = tensors[name].float() * torch.kron(scale, tile)
        return tensors

    source = variant(family, tmp_path / "fp8", change, quantization_config=settings.to_dict())
    floats = variant(family, tmp_path / "float", lambda tensors: tensors | decoded)
    expected = families.reference_logits(transformers.AutoModelForCausalLM.from_pretrained(floats), TOKENS)
    np.testing.assert_allclose(tm.load(source, dtype="float32")(TOKENS), expected, atol=1e-4)
