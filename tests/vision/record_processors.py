"""Records what the processors of transformers that need torchvision return, for test_processors.py.

pip install torch torchvision transformers pillow
python -m tests.vision.record_processors
"""

import json
import tempfile
from importlib.metadata import version
from pathlib import Path

import numpy as np

from tests.vision import tiny

FILE = Path(__file__).with_name("recorded_processors.npz")
SIZES = [(1, 1), (13, 700), (336, 336), (337, 336), (42, 70), (480, 640), (1500, 200), (1100, 1700)]
SIZES += np.random.default_rng(0).integers(5, 900, (6, 2)).tolist()
TILINGS = [{}, {"resize_to_max_canvas": True, "max_patches": 5}]
VIDEOS = [
    (5, (90, 130), {}),
    (2, (700, 1000), {}),
    (50, (56, 84), {"do_sample_frames": True, "fps": 3, "min_pixels": 1}),
    (8, (400, 400), {"cap_pixels_per_frame": True, "max_video_tokens": 200, "min_pixels": 1}),
]


def sample(pixels):
    """512 of the values, at places that are scattered by a large prime."""
    values = np.asarray(pixels, np.float32).ravel()
    return values[np.arange(512, dtype=np.int64) * 1_000_000_007 % values.size]


def entry(name, ids, pixels, **more):
    parts = {"ids": np.int16(ids), "shape": list(pixels.shape), "pixels": np.float16(sample(pixels)), **more}
    return {f"{name}.{key}": value for key, value in parts.items()}


def record():
    import transformers as tf

    found = {"versions": ", ".join(f"{name} {version(name)}" for name in ("transformers", "torchvision"))}
    for tiling, options in enumerate(TILINGS):
        processor = tf.Llama4Processor(tf.Llama4ImageProcessor(**options), tiny.tokenizer())
        for number, size in enumerate(SIZES):
            made = processor(
                images=[tiny.picture(*size)], text="<|image|>", add_special_tokens=False, return_tensors="pt"
            )
            found |= entry(f"llama4.{tiling}.{number}", made["input_ids"][0], made["pixel_values"].float())
    for number, (count, size, settings) in enumerate(VIDEOS):
        processor = tf.Qwen2_5_VLProcessor(
            tf.Qwen2VLImageProcessor(), tiny.tokenizer(), tf.Qwen2VLVideoProcessor(**settings)
        )
        with tempfile.TemporaryDirectory() as folder:
            processor.save_pretrained(folder)
            config = json.dumps(json.loads(Path(folder, "processor_config.json").read_text()))
        made = processor(
            videos=[tiny.clip(count, *size)],
            text="<|video_pad|>",
            video_metadata=[{"fps": 12, "total_num_frames": count}],
            add_special_tokens=False,
        )
        more = {"seconds": float(made["second_per_grid_ts"][0]), "config": config.encode()}
        found |= entry(
            f"qwen.{number}", made["input_ids"][0], np.asarray(made["pixel_values_videos"]), **more
        )
    np.savez_compressed(FILE, **found)


if __name__ == "__main__":
    record()
