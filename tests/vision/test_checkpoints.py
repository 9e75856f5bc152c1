import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
import qwix
import torch
from safetensors.torch import save_file

import tpu_models as tm
from tests.checkpoints.folders import bits_of, config_of, differences, tensors_of
from tests.vision import tiny
from tests.vision.processors import INPUTS
from tests.vision.test_dense import assert_close, batch, forward
from tpu_models.checkpoints.convert import convert
from tpu_models.checkpoints.quantized.quantize import matrices
from tpu_models.evaluation.verify import compare


def respelled(folder, spell):
    """Qwen's checkpoint with the names of transformers' modules, each then changed by `spell`."""
    shutil.copytree(tiny.checkpoint("qwen"), folder)
    tensors = {spell(name): tensor.clone() for name, tensor in tiny.reference("qwen").state_dict().items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def as_first_published(name):
    return name.replace("model.visual.", "visual.").replace("model.language_model.", "model.")


@pytest.mark.parametrize("spell", [str, as_first_published])
def test_both_spellings_of_qwens_names_give_equal_logits_and_come_back(spell, tmp_path):
    source = respelled(tmp_path / "source", spell)
    assert_close(forward(model := tm.load(source), batch("qwen")), "qwen", batch("qwen"))
    tm.save(model, tmp_path / "saved", format="safetensors")
    assert not differences(bits_of(tmp_path / "saved"), bits_of(source))


def test_qwen3_vls_experts_load_and_come_back_in_their_published_layout(tmp_path):
    source = shutil.copytree(tiny.checkpoint("qwen3-moe"), tmp_path / "source")
    tensors = {
        name: (x.mT if ".experts." in name else x).contiguous().clone()
        for name, x in tiny.reference("qwen3-moe").state_dict().items()
    }
    assert tensors["model.language_model.layers.0.mlp.experts.gate_up_proj"].shape == (4, 64, 48)
    save_file(tensors, source / "model.safetensors", {"format": "pt"})
    assert_close(forward(tm.load(source), batch("qwen3-moe")), "qwen3-moe", batch("qwen3-moe"))
    convert(source, tmp_path / "orbax")
    convert(tmp_path / "orbax", tmp_path / "back", format="safetensors")
    assert not differences(bits_of(tmp_path / "back"), bits_of(source))


def test_qwens_flat_config_means_the_same_as_the_nested_one(tmp_path):
    nested = config_of(tiny.checkpoint("qwen"))
    flat = (
        nested["text_config"] | nested | {"rope_theta": 100.0, "text_config": None, "rope_parameters": None}
    )
    flat["rope_scaling"] = {"type": "mrope", "mrope_section": tiny.MROPE["mrope_section"]}
    (tmp_path / "config.json").write_text(json.dumps(flat))
    assert tm.load(tmp_path, weights="abstract").config == tm.load(tiny.checkpoint("qwen")).config


@pytest.mark.parametrize("name", ["qwen", "llama4", "qwen3", "smolvlm"])
def test_a_tower_and_its_settings_come_back_bit_for_bit_through_orbax(name, tmp_path):
    source = tiny.checkpoint(name)
    convert(source, tmp_path / "orbax")
    convert(tmp_path / "orbax", tmp_path / "back", format="safetensors")
    assert not differences(bits_of(tmp_path / "back"), bits_of(source))
    for file in ("preprocessor_config.json", "chat_template.json"):
        assert (tmp_path / "back" / file).read_bytes() == (source / file).read_bytes()
    whole, text = (tm.load(tmp_path / "orbax", language_model_only=only) for only in (False, True))
    assert tm.count_parameters(whole) == tiny.reference(name).num_parameters()
    decoder = [
        x for key, x in tensors_of(source).items() if not key.removeprefix("model.").startswith(whole.towers)
    ]
    assert tm.count_parameters(text) == sum(x.numel() for x in decoder)
    with pytest.raises(tm.Error, match="without `language_model_only`"):
        tm.save(text, tmp_path / "text")
    with pytest.raises(tm.Error, match="reads text only"):
        text(**batch(name))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen", "llama4", "qwen3-moe", "smolvlm"])
def test_transformers_loads_what_is_exported_from_a_config_alone(name, tmp_path):
    from transformers import AutoModelForImageTextToText

    tm.save(model := tm.load(tiny.checkpoint(name), weights="random"), tmp_path / "out", format="safetensors")
    theirs, report = AutoModelForImageTextToText.from_pretrained(tmp_path / "out", output_loading_info=True)
    assert not any(report.values())
    inputs = INPUTS[name]([f"a{tiny.IMAGE[name]}b"], [tiny.picture(30, 50)])
    wanted = theirs(**{key: torch.tensor(value) for key, value in inputs.items()}).logits.detach()
    np.testing.assert_allclose(forward(model, inputs), wanted, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "recipe", "decoder", "tower"),
    [
        ("qwen", "int8", True, False),
        ("llama4", [qwix.QuantizationRule(module_path=".*q_proj", weight_qtype="int8")], True, False),
        ("llama4", [qwix.QuantizationRule(module_path="vision.*", weight_qtype="int8")], False, True),
        ("qwen", [qwix.QuantizationRule(module_path="(visual|layers).*", weight_qtype="int8")], True, True),
    ],
)
def test_a_recipe_keeps_a_tower_float_unless_a_rule_names_it(name, recipe, decoder, tower):
    model = tm.load(tiny.checkpoint(name), quantization=recipe, weights="abstract")
    held = {
        path.split(".")[0]
        for path, x in matrices(model).items()
        if isinstance(x.weight.get_value(), qwix.QArray)
    }
    assert ("layers" in held, model.towers[0] in held) == (decoder, tower)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen", "llama4", "qwen3", "smolvlm"])
def test_verify_compares_the_decoder_of_a_vision_model(name):
    found = list(compare(str(tiny.checkpoint(name)), 12))
    assert len(found) == 4 and max(each.absolute for each in found) < 1e-4


ON_A_MESH = """
import tpu_models as tm
from tests.vision import test_dense as dense, test_engine as paged, tiny
for name, layer in (("qwen", "blocks[0].attn.proj"), ("llama4", "model.layers[0].mlp.fc1"),
        ("qwen3-moe", "blocks[0].attn.proj"), ("smolvlm", "encoder.layers[0].mlp.fc1")):
    model = tm.load(tiny.checkpoint(name), mesh={"data": 2, "model": 2})
    assert not eval(f"model.{model.towers[0]}.{layer}").weight[...].is_fully_replicated
    dense.assert_close(dense.forward(model, dense.batch(name)), name, dense.batch(name))
    text, images = f"a{tiny.IMAGE[name]}b", [tiny.picture(57, 83), tiny.picture(20, 40)]
    prompts = [paged.prompt(text, image=image) for image in images]
    results = tm.LLM(model, **paged.SIZES | {"max_model_len": 512}).generate(prompts, paged.SCORED)
    for result, image in zip(results, images):
        paged.assert_equals_transformers(result, name, paged.INPUTS[name]([text], [image]))
"""


@pytest.mark.slow
def test_sharded_towers_equal_transformers():
    environment = os.environ | {"XLA_FLAGS": "--xla_force_host_platform_device_count=4"}
    done = subprocess.run([sys.executable, "-c", ON_A_MESH], env=environment, capture_output=True, text=True)
    assert not done.returncode, done.stderr[-3000:]
