import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch

import tpu_models as tm
from tests.drafts import DRAFTS, TAPS, Draft, draft_checkpoint, draft_tensors, write_draft
from tests.families import checkpoint
from tests.weight_mapping.hub_mock import downloaded, serving
from tpu_models.checkpoints.formats.eagle3 import open_draft, read_config
from tpu_models.checkpoints.variables import mapped_shapes
from tpu_models.layers import Init
from tpu_models.layers.rope import Rope
from tpu_models.models.eagle3 import Eagle3
from weight_mapping import arrays

ORIGINAL = DRAFTS["original"]


@pytest.fixture(scope="module")
def target():
    return tm.load(checkpoint("llama"), weights="abstract", dtype="bfloat16")


def test_weights_take_the_targets_dtype_and_ids_stay_whole(target):
    opened = open_draft(draft_checkpoint("original"), target)
    assert {name for name, weight in opened.weights.items() if weight.dtype != "bfloat16"} == {"d2t"}
    offsets = arrays.materialize(opened.weights["d2t"])
    np.testing.assert_array_equal(offsets, draft_tensors(ORIGINAL)["d2t"].int().numpy(), strict=True)
    assert opened.model.embed_tokens is None


@pytest.mark.parametrize(
    ("draft", "message"),
    [
        (Draft("original", width=32, target_width=32), "hidden size of 32, and the model has 64"),
        (Draft("speculators", vocab=150), "vocabulary of 150, and the model has 131"),
        (Draft("specforge", taps=(1, 2, 3)), r"layers \[1, 2, 3\], and the model has 2"),
        (Draft("speculators", taps=(1, 0)), "order of the layers"),
        (Draft("angelslim", width=32), "borrows the model's embedding.* 32, and the model 64"),
        (Draft("speculators", head=False), "missing:\n +lm_head.weight"),
        (Draft("speculators", flags={"fc_norm": True, "norm_before_fc": True}), "excludes"),
    ],
)
def test_a_draft_that_does_not_fit_is_refused(draft, message, target, tmp_path):
    with pytest.raises(tm.Error, match=message):
        open_draft(write_draft(tmp_path, draft), target)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"d2t": None}, "missing:\n +d2t"),
        ({"d2t": torch.zeros(40)}, "needs integers"),
        ({"d2t": torch.full((40,), 100)}, "from 100 to 139"),
        ({"d2t": -torch.arange(40)}, "gives 1 ids"),
        ({"fc.weight": torch.zeros(64, 128)}, r"fc.weight is \[64, 128\], not \[64, 192\]"),
        ({"fc.weight": torch.zeros(64, 192).char()}, "fc.weight is int8"),
        ({"mask_hidden": torch.zeros(1, 192)}, "unused:\n +mask_hidden"),
    ],
)
def test_wrong_tensors_are_named(changes, message, target, tmp_path):
    tensors = {name: x for name, x in (draft_tensors(ORIGINAL) | changes).items() if x is not None}
    with pytest.raises(tm.Error, match=message):
        open_draft(write_draft(tmp_path, ORIGINAL, tensors), target)


def test_a_whole_vocabulary_needs_no_offsets(target, tmp_path):
    assert open_draft(write_draft(tmp_path, replace(ORIGINAL, draft_vocab=None)), target).model.d2t is None


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("speculators", {"speculators_model_type": "dflash"}, "'dflash'. Only eagle3"),
        ("speculators", {"transformer_layer_config": []}, "must be an object"),
        ("speculators", {TAPS: "all"}, "must be a list"),
        ("specforge", {"eagle_config": {TAPS: [0, "1"]}}, "must be a whole number"),
        ("specforge", {"eagle_config": {"use_aux_hidden_state": False}}, "not supported"),
        ("specforge", {"model_type": "deepseek_v3"}, "`model_type`"),
        ("specforge", {"quantization_config": {}}, "quantized draft"),
    ],
)
def test_unsupported_configs_are_refused(name, changes, message, target, tmp_path):
    file = shutil.copytree(draft_checkpoint(name), tmp_path / "draft") / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))
    with pytest.raises(tm.Error, match=message):
        open_draft(file.parent, target)


def test_models_and_drafts_are_not_taken_for_each_other(target):
    with pytest.raises(tm.Error, match="not an Eagle3 draft"):
        open_draft(checkpoint("llama"), target)
    with pytest.raises(tm.Error, match="is an Eagle3 draft"):
        tm.load(draft_checkpoint("speculators"))


@pytest.mark.parametrize(
    ("name", "weights"), [("original", "pytorch_model.bin"), ("specforge", "model.safetensors")]
)
def test_a_draft_comes_from_the_hub(name, weights, target, tmp_path):
    files = {"pytorch_model.bin": b"spare", "training_state.pt": b"spare"}
    files |= {file.name: file.read_bytes() for file in draft_checkpoint(name).iterdir()}
    with serving({"org/draft": files}, tmp_path) as server:
        assert open_draft("org/draft", target).weights["fc.weight"].shape == (64, 192)
    assert downloaded(server) == {"config.json", weights}


@pytest.mark.parametrize(
    ("draft", "model", "taps", "theta", "queries"),
    [
        ("yuhuili--EAGLE3-LLaMA3.1-Instruct-8B", "meta-llama--Llama-3.1-8B", (2, 16, 29), 1e4, (4096, 8192)),
        ("SpecForge--llama3-8B-eagle3", "meta-llama--Llama-3.1-8B", (2, 16, 29), 1e4, (4096, 8192)),
        ("SpecForge--qwen3-30B-A3B-eagle3", "Qwen--Qwen3-30B-A3B", (2, 24, 45), 1e6, (4096, 4096)),
        ("AngelSlim--Qwen3-8B_eagle3", "Qwen--Qwen3-8B", (2, 18, 33), 1e6, (4096, 8192)),
    ],
)
def test_published_configs(draft, model, taps, theta, queries, published):
    values = json.loads((published / draft / "config.json").read_text())
    config = read_config(values, tm.load(published / model, weights="abstract"), draft)
    built = Eagle3(config, Init(np.dtype("float32")))
    shapes = mapped_shapes(built)
    assert (built.taps, config.rope) == (taps, Rope(rope_theta=theta))
    assert (shapes["layers.0.self_attn.q_proj.weight"], shapes["d2t"], len(shapes)) == (queries, (32000,), 14)
