"""Our Orbax folders against the library, and what is noticed when one is changed."""

import json
import shutil
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest

import tpu_models as tm
from tests import families
from tests.checkpoints.folders import bits_of, config_of, differences, quantized, state_of
from tests.texts import text_checkpoint
from tpu_models.checkpoints import writer
from tpu_models.checkpoints.convert import convert
from tpu_models.checkpoints.formats import orbax_records

FIXTURE = Path(__file__).parents[1] / "fixture"
UP, GATE = (f"params.layers.0.mlp.{name}_proj.weight" for name in ("up", "gate"))


def save_standard(path, tree):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(path, tree)


def save_with(**options):
    return ocp.Checkpointer(ocp.PyTreeCheckpointHandler(**options)).save


SAVERS = {
    "standard": save_standard,
    "zarr 3": save_with(use_ocdbt=False, use_zarr3=True),
    "zarr 2": save_with(use_ocdbt=False, use_zarr3=False),
    "v1": lambda path, tree: ocp.v1.save(path, tree),
}


def resaved(ours, path, save=save_standard, change=lambda tree: tree, carry="*.json"):
    save(path, change(ocp.StandardCheckpointer().restore(ours)))
    for file in ours.glob(carry):
        shutil.copy(file, path)
    return path


def test_our_records_are_those_that_the_installed_orbax_writes(tmp_path):
    """If this fails, Orbax's format has moved, and orbax_records.py must follow."""
    SAVERS["zarr 3"](
        tmp_path / "theirs", {"params": {"layers": {"0": np.ones(2)}}, "extras": {"a.b": np.ones(1)}}
    )
    keys = [("params", "layers", "0"), ("extras", "a.b")]
    ours = orbax_records.records(keys)
    assert {file.name for file in (tmp_path / "theirs").iterdir()} == {
        *ours,
        *map(orbax_records.array_name, keys),
    }
    for name in ("_METADATA", "_CHECKPOINT_METADATA"):
        theirs, own = json.loads((tmp_path / "theirs" / name).read_text()), json.loads(ours[name])
        assert {key for key, value in theirs.items() if value} <= own.keys()
        assert all(theirs[key] == value for key, value in own.items() if "timestamp" not in key)


@pytest.mark.parametrize("saver", SAVERS)
def test_a_folder_that_plain_orbax_saved_again_gives_the_source_back(saver, tmp_path):
    source = quantized("qwen2", tmp_path / "source", "gptq-4-act-order")
    convert(source, tmp_path / "ours")
    folder = resaved(tmp_path / "ours", tmp_path / "theirs", SAVERS[saver])
    assert not differences(state_of(tm.load(folder)), state_of(tm.load(source)))
    convert(folder, tmp_path / "back", format="safetensors")
    assert not differences(bits_of(tmp_path / "back"), bits_of(source))


def test_parameters_that_were_changed_in_plain_orbax_need_only_the_config(tmp_path):
    convert(families.checkpoint("qwen3"), tmp_path / "ours")
    halve = lambda tree: jax.tree.map(lambda x: x * 0.5, tree["params"])  # noqa: E731
    folder = resaved(tmp_path / "ours", tmp_path / "theirs", change=halve, carry="nothing")
    with pytest.raises(tm.Error, match=r"copy config\.json"):
        tm.load(folder)
    shutil.copy(tmp_path / "ours" / "config.json", folder)
    expected = families.reference("qwen3").model.layers[1].mlp.up_proj.weight.detach() * 0.5
    np.testing.assert_array_equal(tm.load(folder).layers[1].mlp.up_proj.weight[...], expected)


def test_a_resaved_folder_that_lacks_a_chunk_or_its_recipe_is_refused(tmp_path):
    folder = resaved(FIXTURE, tmp_path / "theirs", SAVERS["zarr 2"])
    (folder / "params.norm.weight" / "0").unlink()
    with pytest.raises(tm.Error, match=r"damaged.*norm\.weight"):
        tm.load(folder)
    (folder / "tpu_models.json").unlink()
    with pytest.raises(tm.Error, match=r"lacks the tpu_models\.json"):
        tm.load(folder)


@pytest.mark.parametrize(
    ("copied", "over"),
    [
        (f"{UP}/c.0.0", f"{GATE}/c.0.0"),
        (f"{UP}/c.0.0", f"{UP}/c.1.0"),
        (f"../other/{UP}/c.0.0", f"{UP}/c.0.0"),
    ],
)
def test_a_whole_file_in_the_wrong_place_is_refused(copied, over, tmp_path, monkeypatch):
    monkeypatch.setattr(writer.Budget, "within", lambda _: writer.Budget(2, 16384))
    convert(families.checkpoint("qwen3"), folder := tmp_path / "ours")
    convert(families.checkpoint("qwen2"), tmp_path / "other")
    shutil.copy(folder / copied, folder / over)
    with pytest.raises(tm.Error, match=f"{over} holds other values"):
        tm.load(folder)


def test_another_dtype_of_the_same_size_is_refused(tmp_path):
    convert(families.checkpoint("qwen3"), tmp_path, dtype="bfloat16")
    file = tmp_path / UP / "zarr.json"
    file.write_text(file.read_text().replace("bfloat16", "float16"))
    with pytest.raises(tm.Error, match=r"zarr\.json has been changed"):
        tm.load(tmp_path)


def test_hand_edits_are_followed_and_reported(tmp_path, caplog):
    convert(text_checkpoint(), tmp_path)
    caplog.clear()  # It may speak of the memory that earlier tests have left in this process.
    config = config_of(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(config, sort_keys=True), "utf-16")
    tm.load(tmp_path)
    assert not caplog.text
    config["rope_parameters"]["rope_theta"] = 70000.0
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "chat_template.jinja").write_text("mine")
    assert tm.load(tmp_path).config.rope.rope_theta == 70000
    assert "`rope_parameters.rope_theta` was 10000.0 and is 70000.0" in caplog.text
    assert "chat_template.jinja was edited" in caplog.text


def test_a_manifest_with_checksums_stays_readable(tmp_path, caplog):
    folder = shutil.copytree(FIXTURE, tmp_path / "folder")
    shutil.copy(FIXTURE.with_name("manifest_with_checksums.json"), folder / "tpu_models.json")
    assert not differences(state_of(tm.load(folder)), state_of(tm.load(FIXTURE))) and not caplog.text
