"""What transformers' processors return.

Only Qwen's image processor runs without torchvision. The others' steps are spelled out here in plain torch
and Pillow; test_processors.py holds our code against values recorded from the real ones too.
"""

from types import SimpleNamespace

import numpy as np
import torch
from PIL import Image

from tests.vision import tiny


def qwen_images(images, **settings):
    from transformers import Qwen2VLImageProcessorPil

    return Qwen2VLImageProcessorPil(**tiny.PREPROCESSORS["qwen"] | settings)(images, return_tensors="np")


def qwen_video(frames, **settings):
    """Each frame as an image, whose two equal steps in time give way to those of a pair of frames."""
    done = [qwen_images([frame], **settings) for frame in [*frames, *frames[len(frames) - len(frames) % 2 :]]]
    single = [each["pixel_values"].reshape(-1, 3, 2, 16)[:, :, 0] for each in done]
    pairs = [np.stack(pair, axis=2).reshape(-1, 96) for pair in zip(single[::2], single[1::2], strict=True)]
    return np.concatenate(pairs), [len(pairs), *done[0]["image_grid_thw"][0, 1:]]


def qwen_inputs(texts, images=(), videos=(), rates=()):
    inputs = dict(qwen_images(list(images))) if images else {}
    if videos:
        pixels, grids = zip(*map(qwen_video, videos), strict=True)
        inputs |= {"pixel_values_videos": np.concatenate(pixels), "video_grid_thw": np.array(grids)}
        inputs["second_per_grid_ts"] = 2 / np.array(rates, np.float32)
    for kind in ("image", "video"):
        pad = f"<|{kind}_pad|>"
        texts = replaced(
            texts, pad, [pad * (grid.prod() // 4) for grid in inputs.get(f"{kind}_grid_thw", ())]
        )
    ids = (inputs := inputs | tokenized(texts))["input_ids"]
    return inputs | {
        "mm_token_type_ids": (ids == tiny.IDS["<|image_pad|>"]) + 2 * (ids == tiny.IDS["<|video_pad|>"])
    }


def llama4_tiles(image, tile=24, most=6):
    """`[tiles, 3, tile, tile]`, and the canvas in tiles."""
    height, width = image.height, image.width
    grids = [(h + 1, w + 1) for h, w in np.ndindex(most, most) if (h + 1) * (w + 1) <= most]
    options = [(min(h * tile / height, w * tile / width), h, w) for h, w in grids]
    _, down, across = min(options, key=lambda o: (o[0] < 1, o[0] if o[0] >= 1 else -o[0], o[1] * o[2]))
    box = min(max(height, tile), down * tile), min(max(width, tile), across * tile)
    scale = min(box[0] / height, box[1] / width)
    size = (box[1], int(height * scale)) if scale < box[0] / height else (int(width * scale), box[0])
    canvas = Image.new("RGB", (across * tile, down * tile))
    canvas.paste(image.resize([max(1, side) for side in size], Image.Resampling.BILINEAR))
    tiles = [
        canvas.crop((x * tile, y * tile, (x + 1) * tile, (y + 1) * tile)) for y, x in np.ndindex(down, across)
    ]
    if tiles[1:]:
        tiles.append(image.resize((tile, tile), Image.Resampling.BILINEAR))
    pixels = torch.tensor(np.stack(tiles)).permute(0, 3, 1, 2).to(torch.bfloat16) * (1 / 255)
    return ((pixels - 0.5) / 0.5).float().numpy(), (down, across)


def llama4_inputs(texts, images=(), **options):
    done, tile = [llama4_tiles(image) for image in images], "<|patch|>" * 9
    layouts = [
        ("<|tile_x_separator|>".join([tile] * across) + "<|tile_y_separator|>") * down * (down * across > 1)
        for _, (down, across) in done
    ]
    texts = replaced(
        texts, "<|image|>", [f"<|image_start|>{each}<|image|>{tile}<|image_end|>" for each in layouts]
    )
    pixels = {"pixel_values": np.concatenate([tiles for tiles, _ in done])} if images else {}
    return tokenized(texts, **options) | pixels


def qwen3_inputs(texts, images=(), videos=(), rates=()):
    """The videos must need no resizing."""
    inputs = dict(qwen_images(list(images), **tiny.HALVES)) if images else {}
    texts = replaced(
        texts, "<|image_pad|>", ["<|image_pad|>" * (x.prod() // 4) for x in inputs.get("image_grid_thw", ())]
    )
    if videos:
        pixels, grids = zip(*(qwen_video(video, **tiny.HALVES) for video in videos), strict=True)
        inputs |= {"pixel_values_videos": np.concatenate(pixels), "video_grid_thw": np.array(grids)}
        layouts = [
            "".join(
                f"<{(first + min(first + 1, len(video) - 1)) / 2 / rate:.1f} seconds>"
                + tiny.VIDEO.replace("<|video_pad|>", "<|video_pad|>" * (grid[1] * grid[2] // 4))
                for first in range(0, len(video), 2)
            )
            for video, grid, rate in zip(videos, grids, rates, strict=True)
        ]
        texts = replaced(texts, tiny.VIDEO, layouts)
    ids = (inputs := inputs | tokenized(texts))["input_ids"]
    return inputs | {
        "mm_token_type_ids": (ids == tiny.IDS["<|image_pad|>"]) + 2 * (ids == tiny.IDS["<|video_pad|>"])
    }


def smolvlm_inputs(texts, images=()):
    """By transformers' own image processor, and its own layout of tokens."""
    from transformers import Idefics3ImageProcessorPil, Idefics3Processor

    if not images:
        return tokenized(texts)
    left = iter(images)
    rows = [[next(left) for _ in range(text.count("<image>"))] for text in texts]
    done = Idefics3ImageProcessorPil(**tiny.PREPROCESSORS["smolvlm"])(rows, return_row_col_info=True)
    names = SimpleNamespace(
        fake_image_token="<fake_token_around_image>",
        global_image_tag="<global-img>",
        image_token="<image>",
        image_seq_len=4,
    )
    layouts = [Idefics3Processor.replace_image_token(names, done, index) for index in range(len(images))]
    pixels = {key: np.asarray(done[key]) for key in ("pixel_values", "pixel_attention_mask")}
    return tokenized(replaced(texts, "<image>", layouts)) | pixels


INPUTS = {"qwen": qwen_inputs, "llama4": llama4_inputs, "smolvlm": smolvlm_inputs}
INPUTS |= {"qwen3": qwen3_inputs, "qwen3-moe": qwen3_inputs, "qwen3.5": qwen3_inputs}


def replaced(texts, mark, layouts):
    return "\0".join(texts).replace(mark, "{}").format(*layouts).split("\0")


def tokenized(texts, **options):
    """Padded on the left."""
    rows = [tiny.tokenizer().encode(text, **options) for text in texts]
    length = max(map(len, rows))
    ids = np.array([[0] * (length - len(row)) + row for row in rows])
    return {
        "input_ids": ids,
        "attention_mask": (np.arange(length)[::-1] < [[len(row)] for row in rows]).astype(int),
    }
