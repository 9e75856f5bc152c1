import json
import shutil

import numpy as np
import pytest

import tpu_models as tm
from tests.vision import processors, tiny
from tests.vision.tiny import clip, picture
from tpu_models.models.llama4 import vision as llama4_vision
from tpu_models.models.llama4.processor import TileProcessor
from tpu_models.models.qwen2_5_vl import vision as qwen2_5_vl_vision
from tpu_models.models.qwen2_5_vl.processor import PatchProcessor

SIZES = [(1, 1), (13, 700), (336, 336), (337, 336), (42, 70), (480, 640), (1500, 200), (1100, 1700)]
SIZES += np.random.default_rng(0).integers(5, 900, (6, 2)).tolist()
TOKENS = {"image": tiny.IDS["<|image_pad|>"], "video": tiny.IDS["<|video_pad|>"]}
ROOM = 10**6


def qwen(folder=None, **tower):
    return PatchProcessor(qwen2_5_vl_vision.TowerConfig.read(tower), TOKENS, folder)


def llama4(**tower):
    config = llama4_vision.TowerConfig.read(tiny.LLAMA_TOWER | tower, tiny.LLAMA_IDS)
    return TileProcessor(config, None, tiny.IDS.get)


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


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"resize_to_max_canvas": True, "max_patches": 5}])
def test_llama_4_equals_the_processor_that_needs_torchvision(options):
    pytest.importorskip("torchvision")
    from transformers import Llama4ImageProcessor, Llama4Processor

    ours, theirs = (
        llama4(image_size=336, patch_size=14),
        Llama4Processor(Llama4ImageProcessor(**options), tiny.tokenizer()),
    )
    for size in SIZES:
        item = ours.read("image", picture(*size), options, ROOM)
        wanted = theirs(
            images=[picture(*size)], text="<|image|>", add_special_tokens=False, return_tensors="pt"
        )
        assert ours.expand(item) == wanted["input_ids"][0].tolist()
        error = np.abs(tiles(ours, item) - wanted["pixel_values"].float().numpy())
        assert error.max() <= 2 / 127.5 and error.mean() < 1e-3  # Two levels of 255, from the resampling.


@pytest.mark.slow
@pytest.mark.parametrize(
    ("count", "size", "settings"),
    [
        (5, (90, 130), {}),
        (2, (700, 1000), {}),
        (50, (56, 84), {"do_sample_frames": True, "fps": 3, "min_pixels": 1}),
        (8, (400, 400), {"cap_pixels_per_frame": True, "max_video_tokens": 200, "min_pixels": 1}),
    ],
)
def test_qwens_video_equals_the_processor_that_needs_torchvision(count, size, settings, tmp_path):
    pytest.importorskip("torchvision")
    from transformers import Qwen2_5_VLProcessor, Qwen2VLImageProcessor, Qwen2VLVideoProcessor

    theirs = Qwen2_5_VLProcessor(Qwen2VLImageProcessor(), tiny.tokenizer(), Qwen2VLVideoProcessor(**settings))
    theirs.save_pretrained(tmp_path)
    frames, metadata = clip(count, *size), {"fps": 12, "total_num_frames": count}
    wanted = theirs(
        videos=[frames], text="<|video_pad|>", video_metadata=[metadata], add_special_tokens=False
    )
    item = (ours := qwen(tmp_path)).read("video", (frames, metadata), {}, ROOM)
    assert ours.expand(item) == list(wanted["input_ids"][0])
    assert item.seconds == pytest.approx(float(wanted["second_per_grid_ts"][0]))
    error = np.abs(patches(ours, item) - np.asarray(wanted["pixel_values_videos"]))
    assert error.max() <= 2.01 / 255 / 0.26 and error.mean() < 1e-3
