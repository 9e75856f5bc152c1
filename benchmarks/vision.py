"""Seconds to encode an image with Qwen2.5-VL-3B's tower and random weights, beside transformers.

    python benchmarks/vision.py [--only ours|transformers] [--dtype bfloat16] [--side 448] [--runs 3]

Both go from a PIL image to the rows that the decoder takes. transformers needs torch.
"""

import argparse
import json
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

TOWER = {"hidden_size": 1280, "intermediate_size": 3420, "num_heads": 16, "out_hidden_size": 2048}
# As small a decoder as takes the tower's rows. It never runs.
DECODER = {"model_type": "qwen2_5_vl", "vocab_size": 256, "hidden_size": 2048, "intermediate_size": 256}
DECODER |= {"num_hidden_layers": 1, "num_attention_heads": 16, "image_token_id": 1, "video_token_id": 2}

Encode = Callable[[Image.Image], Any]


def ours(tower: dict[str, Any], dtype: str) -> Encode:
    import jax

    import tpu_models as tm
    from tpu_models.engine.device.encoder import Encoder

    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(DECODER | {"vision_config": tower}))
        llm = tm.LLM(folder, weights="random", dtype=dtype, max_model_len=2048, max_num_seqs=1)
    encoder = Encoder(llm.frontend.attacher.processor, None)
    encoder.set_model(llm.engine.model, jax.tree.leaves(llm.engine.model))

    def encode(image: Image.Image) -> Any:
        submission = llm.frontend.prepare({"prompt_token_ids": [1], "multi_modal_data": {"image": image}})
        return encoder.rows(submission.attachments.pieces[0])

    return encode


def theirs(tower: dict[str, Any], dtype: str) -> Encode:
    import torch
    from transformers import Qwen2VLImageProcessorPil
    from transformers.models.qwen2_5_vl import modeling_qwen2_5_vl as qwen

    config = qwen.Qwen2_5_VLVisionConfig(**tower)
    processor = Qwen2VLImageProcessorPil()
    with torch.device("meta"):  # Its own initialization takes longer than the measurement.
        model = qwen.Qwen2_5_VisionTransformerPretrainedModel._from_config(config, dtype=dtype)
    model = model.to_empty(device="cpu").eval().requires_grad_(False)
    model.rotary_emb = qwen.Qwen2_5_VLVisionRotaryEmbedding(config)
    values = torch.randn(max(each.numel() for each in model.parameters())) * 0.02
    for each in model.parameters():
        each.copy_(values[: each.numel()].view(each.shape) + (each.ndim == 1))

    @torch.inference_mode()
    def encode(image: Image.Image) -> Any:
        inputs = processor(image, return_tensors="pt")
        return model(inputs["pixel_values"].to(model.dtype), inputs["image_grid_thw"]).pooler_output.float()

    return encode


def main() -> None:
    engines = {"ours": ours, "transformers": theirs}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=engines)
    parser.add_argument("--dtype", default="bfloat16", choices=("bfloat16", "float32"))
    parser.add_argument("--side", type=int, default=448)
    parser.add_argument("--depth", type=int, default=32, help="fewer blocks, for a quick look")
    parser.add_argument("--runs", type=int, default=3)
    options = parser.parse_args()
    tower = TOWER | {"depth": options.depth, "fullatt_block_indexes": list(range(7, options.depth, 8))}
    random = np.random.default_rng(0)
    for name in [options.only] if options.only else engines:
        encode = engines[name](tower, options.dtype)
        seconds = []
        for _ in range(1 + options.runs):  # Each image is new, so no cache has it.
            image = Image.fromarray(random.integers(0, 256, (options.side, options.side, 3), np.uint8))
            start = time.perf_counter()
            rows = np.asarray(encode(image), np.float32)
            seconds.append(time.perf_counter() - start)
            assert np.isfinite(rows).all()
        first, *later = seconds
        print(
            f"{name}, {options.dtype}: {list(rows.shape)} in {statistics.median(later or [first]):.2f} s "
            f"(first {first:.2f} s, then {' '.join(f'{each:.2f}' for each in later)})"
        )


if __name__ == "__main__":
    main()
