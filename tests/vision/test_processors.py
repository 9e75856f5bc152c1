import json
import shutil

import numpy as np
import pytest

import tpu_models as tm
from tests.vision import processors, tiny
from tests.vision.record_processors import FILE, SIZES, TILINGS, VIDEOS, sample
from tests.vision.tiny import clip, picture
from tpu_models.models.llama4 import vision as llama4_vision
from tpu_models.models.llama4.processor import CanvasProcessor
from tpu_models.models.qwen2_5_vl import vision as qwen2_5_vl_vision
from tpu_models.models.qwen2_5_vl.processor import PatchProcessor

TOKENS = {"image": tiny.IDS["<|image_pad|>"], "video": tiny.IDS["<|video_pad|>"]}
ROOM = 10**6


def qwen(folder=None, **tower):
    return PatchProcessor(qwen2_5_vl_vision.TowerConfig.read(tower), TOKENS, folder)


def llama4(**tower):
    config = llama4_vision.TowerConfig.read(tiny.LLAMA_TOWER | tower, tiny.LLAMA_IDS)
    return CanvasProcessor(config, None, tiny.IDS.get)


def patches(processor, item):
    return np.concatenate([processor.patches(item.kind, piece) for piece in item.pieces])


def tiles(processor, item):
    return np.concatenate([processor.inputs("image", piece)[0] for piece in item.pieces])


def test_qwens_images_equal_transformers():
    from transformers import Qwen2VLImageProcessorPil

    for size in SIZES:
        item, wanted = (
            qwen().read("image", picture(*size), {}, ROOM),
            Qwen2VLImageProcessorPil()(picture(*size)),
        )
        assert list(item.grid) == (wanted["image_grid_thw"][0] // [1, 2, 2]).tolist()
        np.testing.assert_allclose(patches(qwen(), item), wanted["pixel_values"], atol=1e-6)


@pytest.mark.parametrize(
    ("file", "settings"),
    [
        ("preprocessor_config.json", {"size": {"shortest_edge": 9000, "longest_edge": 12000}, "resample": 2}),
        (
            "preprocessor_config.json",
            {"size": {"shortest_edge": 1, "longest_edge": 10**6}, "max_pixels": 4000},
        ),
        ("processor_config.json", {"image_mean": 0.5, "image_std": [0.1, 0.2, 0.3], "rescale_factor": 0.01}),
        ("processor_config.json", {"do_normalize": False}),
    ],
)
def test_a_checkpoints_own_settings_are_followed(file, settings, tmp_path):
    from transformers import Qwen2VLImageProcessorPil

    (tmp_path / file).write_text(
        json.dumps(settings if file.startswith("pre") else {"image_processor": settings})
    )
    wanted = Qwen2VLImageProcessorPil.from_pretrained(tmp_path)(image := picture(60, 130))["pixel_values"]
    np.testing.assert_allclose(
        patches(ours := qwen(tmp_path), ours.read("image", image, {}, ROOM)), wanted, atol=1e-5
    )


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("qwen", {"patch_size": 14}),
        ("qwen", {"do_resize": False}),
        ("qwen", {"image_std": [1, 1]}),
        ("llama4", {"size": 9}),
    ],
)
def test_settings_that_do_not_fit_the_model_are_refused(name, settings, tmp_path):
    shutil.copy(tiny.checkpoint(name) / "config.json", tmp_path)
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(settings))
    processor = tm.load(tmp_path, weights="abstract").processor(tmp_path, tiny.IDS.get)
    with pytest.raises(tm.Error, match=next(iter(settings))):
        processor.read("image", picture(9, 9), {}, ROOM)


def test_llama_4s_tiles_equal_the_steps_of_its_processor():
    ours = llama4(image_size=336, patch_size=14)
    for size in SIZES:
        item, (wanted, grid) = (
            ours.read("image", picture(*size), {}, ROOM),
            processors.llama4_tiles(picture(*size), 336, 16),
        )
        assert item.grid == grid
        np.testing.assert_array_equal(tiles(ours, item), wanted)


@pytest.fixture(scope="module")
def recorded():
    with np.load(FILE) as file:
        return dict(file)


def error_against(recorded, name, ids, pixels):
    assert ids == recorded[f"{name}.ids"].tolist()
    assert list(pixels.shape) == recorded[f"{name}.shape"].tolist()
    return np.abs(sample(pixels) - recorded[f"{name}.pixels"])


@pytest.mark.parametrize("tiling", range(len(TILINGS)))
def test_llama_4_equals_what_the_processor_of_transformers_gave(tiling, recorded):
    ours = llama4(image_size=336, patch_size=14)
    for number, size in enumerate(SIZES):
        item = ours.read("image", picture(*size), TILINGS[tiling], ROOM)
        error = error_against(recorded, f"llama4.{tiling}.{number}", ours.expand(item), tiles(ours, item))
        assert error.max() <= 2 / 127.5 and error.mean() < 1e-3  # Two levels of 255, from the resampling.


@pytest.mark.parametrize("number", range(len(VIDEOS)))
def test_qwens_video_equals_what_the_processor_of_transformers_gave(number, recorded, tmp_path):
    count, size, _ = VIDEOS[number]
    (tmp_path / "processor_config.json").write_bytes(recorded[f"qwen.{number}.config"].item())
    ours = qwen(tmp_path)
    item = ours.read("video", (clip(count, *size), {"fps": 12, "total_num_frames": count}), {}, ROOM)
    assert item.seconds == pytest.approx(recorded[f"qwen.{number}.seconds"])
    error = error_against(recorded, f"qwen.{number}", ours.expand(item), patches(ours, item))
    assert error.max() <= 2.01 / 255 / 0.26 and error.mean() < 1e-3
