"""KL to float32 of each recipe, through the dense pass and the engine, beside llama.cpp's weight formats.

    python benchmarks/quality.py [--gguf q8_0.gguf q4_0.gguf] [--rows int4:g32 ...] [--cache FOLDER]

The default text is the Jargon File, which is in the public domain (Debian's jargon-text). Calibration uses
another document: the language reference that comes with Python. GGUF files need `pip install gguf`. Their
weights are decoded and run through the float32 dense pass, so they are spared the rounding of activations
that llama.cpp adds.
"""

import argparse
import gzip
import hashlib
import pydoc_data.topics
import re
import tempfile
from functools import partial
from pathlib import Path

import jax.numpy as jnp
import numpy as np

import tpu_models as tm
from quantization import recipes
from tpu_models.checkpoints.quantized import corpus, quantize
from tpu_models.checkpoints.tokenizer import tokenizer_in
from tpu_models.evaluation.perplexity import Scorer, dense_scorer, measure
from tpu_models.evaluation.scoring import log_probs
from weight_mapping import hub

WINDOW = 512
ROWS = ["int8:g32", "int8-w8a8:g32", "int4:g32+plain", "int4:g32", "int4-w4a8:g32", "int4:g32+calibrated"]
GGUF_NAMES = {
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
    "token_embd": "embed_tokens",
    "output": "lm_head",
}


def prose(text: str) -> str:
    """The long paragraphs that are nearly all words, without their hard line breaks."""
    paragraphs = (" ".join(paragraph.split()) for paragraph in re.split(r"\n\s*\n", text))
    wordy = (
        p for p in paragraphs if len(p) > 300 and sum(c.isalpha() or c == " " for c in p) > 0.93 * len(p)
    )
    return "\n\n".join(wordy)


def remembered(source: str, folder: Path) -> Scorer:
    """The float32 model's scores, computed once for each window."""
    scorers: list[Scorer] = []

    def score(window: list[int]) -> np.ndarray:
        file = folder / f"{hashlib.sha256(repr((source, window)).encode()).hexdigest()[:16]}.npy"
        if not file.exists():
            scorers[:] = scorers or [dense_scorer(tm.load(source, dtype="float32"))]
            np.save(file, scorers[0](window))
        return np.load(file)

    return score


def from_gguf(source: str, file: Path) -> tuple[object, int]:
    """The float32 model holding a Llama-family GGUF file's matrices, and the bytes of all its tensors."""
    import gguf

    model = tm.load(source, dtype="float32")
    tensors = gguf.GGUFReader(file).tensors
    layers = quantize.matrices(model)
    for tensor in (tensor for tensor in tensors if len(tensor.shape) == 2):
        *block, kind, _ = tensor.name.split(".")
        layer = layers.pop(f"layers.{block[1]}.{GGUF_NAMES[kind]}" if block else GGUF_NAMES[kind])
        values = gguf.dequantize(tensor.data, tensor.tensor_type)
        if kind in ("attn_q", "attn_k"):  # GGUF interleaves the two halves of each head.
            values = values.reshape(-1, model.config.head_size // 2, 2, values.shape[1]).swapaxes(1, 2)
        layer.weight.set_value(jnp.asarray(values.reshape(layer.weight.shape)))
    assert not layers, f"{file} lacks {list(layers)}"
    return model, sum(int(tensor.n_bytes) for tensor in tensors)


def from_recipe(source: str, row: str, calibration: Path) -> tuple[object, int]:
    name, _, variant = row.partition("+")
    recipe = recipes.resolve(name).to_dict()
    if variant == "plain":
        recipe["rules"][-1]["weight_calibration_method"] = "absmax,1"
    model = tm.load(source, "float32", recipe, calibration=calibration if variant == "calibrated" else None)
    if variant == "calibrated":
        print(model.quantization.notes[-1])
    return model, model.quantization.bytes_after


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--text", type=Path, default=Path("/usr/share/doc/jargon-text/jargon.txt.gz"))
    parser.add_argument("--tokens", type=int, default=2048)
    parser.add_argument("--calibration-characters", type=int, default=60_000)
    parser.add_argument("--gguf", type=Path, nargs="*", default=[])
    parser.add_argument("--rows", nargs="*", default=ROWS)
    parser.add_argument("--passes", nargs="+", choices=["dense", "engine"], default=["dense", "engine"])
    parser.add_argument("--cache", type=Path, help="keeps the float32 scores between runs")
    args = parser.parse_args()

    data = args.text.read_bytes()
    text = prose((gzip.decompress(data) if args.text.suffix == ".gz" else data).decode())
    tokenizer = tokenizer_in(hub.locate(args.model, None, weights=False))
    windows = corpus.windows(text, tokenizer, WINDOW, args.tokens)
    with tempfile.TemporaryDirectory() as scratch:
        calibration = Path(scratch, "calibration.txt")
        manual = prose("\n\n".join(pydoc_data.topics.topics.values()))
        calibration.write_text(manual[: args.calibration_characters], encoding="utf-8")
        reference = remembered(args.model, args.cache or Path(scratch))
        print(f"float32: perplexity {measure(windows, reference).perplexity:.3f}")
        print(
            "| Weights | Packed MB | Pass | KL | Top-1 | Perplexity |\n| --- | --- | --- | --- | --- | --- |"
        )
        for row in [*args.gguf, *args.rows]:
            ours = isinstance(row, str)
            model, size = from_recipe(args.model, row, calibration) if ours else from_gguf(args.model, row)
            for kind in args.passes if ours else ["dense"]:
                score = dense_scorer(model)
                if kind == "engine":
                    llm = tm.LLM(model, max_model_len=WINDOW, max_num_seqs=1, kv_cache_dtype="bfloat16")
                    score = partial(log_probs, llm)
                    kind = f"engine ({llm.stats()['backend']})"
                found = measure(windows, score, reference)
                figures = f"{found.kl:.4f} | {found.top1_agreement:.1%} | {found.perplexity:.3f}"
                print(f"| {row if ours else row.name} | {size / 1e6:.2f} | {kind} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
