import re

import pytest

from tests import families
from tests.checkpoints.folders import quantized, tensors_of, variant, with_mtp
from tests.weight_mapping.hub_mock import downloaded, serving
from tpu_models.checkpoints.convert import convert
from tpu_models.cli.inspect import inspect
from weight_mapping import safetensors
from weight_mapping.errors import CheckpointError


@pytest.fixture
def shown(capsys):
    def run(source, **options):
        inspect(str(source), **options)
        facts, rows = (
            [re.split(r"  +", line) for line in part.splitlines()]
            for part in capsys.readouterr().out.split("\n\n")
        )
        return dict(facts), {name: rest for name, *rest in rows[1:]}

    return run


def test_layers_and_experts_are_folded(shown):
    facts, rows = shown(families.checkpoint("qwen3-moe"))
    assert facts["architecture"] == "Qwen3MoeForCausalLM"
    assert facts["parameters"] == f"{families.reference('qwen3-moe').num_parameters():,}"
    target = "layers.*.mlp.experts.up_proj.weight [6, 64, 32]"
    assert rows["model.layers.*.mlp.experts.*.up_proj.weight"] == ["6", "[32, 64]", "float32", target]


@pytest.mark.parametrize(
    "make",
    [
        lambda path: quantized("deepseek", path, "fp8-tensor", before=with_mtp, num_nextn_predict_layers=1),
        lambda path: quantized("gpt-oss", path, "mxfp4", r".*experts\.(gate_up|down)_proj"),
        lambda path: quantized("qwen3", path, "gptq-4-act-order"),
        lambda path: variant("qwen2", path, tie_word_embeddings=True),
    ],
)
def test_every_stored_tensor_is_listed_from_the_headers_alone(make, shown, tmp_path, monkeypatch):
    monkeypatch.delattr(safetensors.FileTensor, "read")
    rows = shown(make(tmp_path), every=True)[1]
    expected = {
        n: ["1", str(list(t.shape)), str(t.dtype).removeprefix("torch.")]
        for n, t in tensors_of(tmp_path).items()
    }
    assert {name: row[:3] for name, row in rows.items()} == expected


def test_an_orbax_folder(shown, tmp_path):
    source = variant("deepseek", tmp_path / "source", with_mtp, num_nextn_predict_layers=1)
    convert(source, tmp_path / "orbax", quantization="fp8")
    facts, rows = shown(tmp_path / "orbax")
    assert (facts["format"], facts["quantization"]) == ("orbax", "a recipe")
    assert rows["params.layers.*.self_attn.o_proj.weight.qvalue"][:3] == ["2", "[64, 96]", "float8_e4m3fn"]
    assert rows["model.layers.*.enorm.weight"][3] == "ignored: the multi-token prediction layer"


def test_a_hub_model_is_not_downloaded(shown, tmp_path):
    source = families.checkpoint("llama")
    with serving(
        {"org/model": {file.name: file.read_bytes() for file in source.iterdir()}}, tmp_path
    ) as server:
        assert shown("org/model") == shown(source)
        assert "model.safetensors" not in downloaded(server)


def test_a_config_alone_and_a_checkpoint_that_does_not_fit(shown, tmp_path):
    with pytest.raises(CheckpointError, match="misshapen"):
        shown(variant("llama", tmp_path, vocab_size=50))
    (tmp_path / "model.safetensors").unlink()
    facts, rows = shown(tmp_path)
    assert facts["format"].startswith("no weights") and rows["model.embed_tokens.weight"][1] == "[50, 64]"
