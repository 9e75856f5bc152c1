"""`tpu-models perplexity`."""

import json
import logging
from dataclasses import asdict
from functools import partial
from typing import TYPE_CHECKING, Annotated

import typer

from tpu_models.cli.options import EngineFlags, Source, parse_mesh
from weight_mapping.errors import ConfigError, InputError

if TYPE_CHECKING:
    from tpu_models.evaluation.perplexity import Scorer

_WINDOW = 512
_LOADING = {
    "dtype",
    "quantization",
    "calibration",
    "weights",
    "revision",
    "language_model_only",
    "hf_overrides",
}
_SHARED = ("mesh", "tensor_parallel_size", "max_model_len", "backend", "language_model_only")
"""The flags that also apply to the model after `--against`."""


def perplexity(
    engine: EngineFlags,
    model: Source,
    text: Annotated[str, typer.Option(help="A text file.")],
    against: Annotated[
        str | None, typer.Option(help="A model to compare with. It gets no recipe and no quantized cache.")
    ] = None,
    against_dtype: Annotated[str | None, typer.Option(help="Its dtype, if not that of --dtype.")] = None,
    context: Annotated[
        int | None, typer.Option(min=2, help=f"Tokens in a window; by default {_WINDOW}, if they fit.")
    ] = None,
    max_tokens: Annotated[
        int | None, typer.Option(min=2, help="Score only the first so many tokens.")
    ] = None,
    dense: Annotated[bool, typer.Option("--dense", help="Run model(tokens), not the engine.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Write JSON.")] = False,
) -> None:
    """Perplexity on a text. With --against, also the KL from that model and the top-1 agreement."""
    from rich.console import Console
    from rich.progress import track

    from tpu_models.checkpoints.quantized import corpus
    from tpu_models.checkpoints.tokenizer import has_tokenizer, tokenizer_in
    from tpu_models.evaluation.perplexity import measure
    from weight_mapping import hub

    if against_dtype and not against:
        raise ConfigError("--against-dtype needs --against.")
    if dense and (engine.kv_cache_dtype, engine.backend) != ("auto", "auto"):
        raise ConfigError("--dense runs no engine, so it cannot take --kv-cache-dtype or --backend.")
    parse_mesh(engine.mesh, engine.tensor_parallel_size)  # Refused before anything is read.
    logging.getLogger("tpu_models").setLevel(logging.INFO)  # Shows a recipe's report.
    content = corpus.read_corpus(text)
    revision = None if engine.tokenizer else engine.revision
    tokenizer = tokenizer_in(hub.locate(engine.tokenizer or model, revision, weights=False))
    if against and not engine.tokenizer:
        other = hub.locate(against, None, weights=False)
        if has_tokenizer(other) and tokenizer_in(other).get_vocab() != tokenizer.get_vocab():
            raise InputError(f"{model} and {against} have different tokenizers, so they cannot be compared.")

    scorers = [_open(model, engine, dense)]
    if against:
        shared = {name: getattr(engine, name) for name in _SHARED}
        scorers.append(_open(against, EngineFlags(dtype=against_dtype or engine.dtype, **shared), dense))
    longest = min(length for _, length in scorers)
    if context and context > longest:
        raise ConfigError(f"--context is {context}, but the longest sequence is {longest} tokens.")
    windows = corpus.windows(content, tokenizer, context or min(_WINDOW, longest), max_tokens)
    console = Console(stderr=True)
    shown = track(windows, "Scoring", console=console, transient=True, disable=not console.is_terminal)
    quality = measure(shown, *(scorer for scorer, _ in scorers))
    if as_json:
        print(json.dumps({name: value for name, value in asdict(quality).items() if value is not None}))
        return
    print(f"Perplexity       {quality.perplexity:.4f} over {quality.tokens:,} tokens")
    if against:
        print(f"Against          {quality.against_perplexity:.4f}")
        print(f"KL               {quality.kl:.6f} nats per token")
        print(f"Top-1 agreement  {quality.top1_agreement:.2%}")


def _open(source: str, flags: EngineFlags, dense: bool) -> tuple["Scorer", int]:
    """A scorer, and the longest window that it takes."""
    from tpu_models.checkpoints.load import load
    from tpu_models.engine.settings import context_of
    from tpu_models.evaluation.perplexity import dense_scorer
    from tpu_models.evaluation.scoring import log_probs

    if not dense:
        llm = flags.open(source, max_num_seqs=flags.max_num_seqs or 1)
        return partial(log_probs, llm), llm.max_model_len
    loading = {name: value for name, value in flags.arguments().items() if name in _LOADING}
    model = load(source, mesh=parse_mesh(flags.mesh, flags.tensor_parallel_size), **loading)
    return dense_scorer(model), flags.max_model_len or context_of(model.config)
