"""The flags that commands share."""

import functools
import inspect
import json
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, fields, replace
from typing import TYPE_CHECKING, Annotated, Any

import typer

from weight_mapping.errors import ConfigError

if TYPE_CHECKING:
    from tpu_models.engine.llm import LLM
    from tpu_models.engine.requests.params import SamplingParams

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_SOURCE = "A hub id, a Hugging Face folder or a folder that `convert` wrote."

Source = Annotated[str, typer.Argument(help=_SOURCE)]
Model = Annotated[str, typer.Option("--model", "-m", help=_SOURCE)]
Lora = Annotated[str | None, typer.Option(help="A LoRA adapter's folder or hub id.")]


def section(title: str) -> Callable[..., Any]:
    """Makes the flags that the help lists under this title."""
    return lambda text, *names, **more: typer.Option(*names, help=text, rich_help_panel=title, **more)


_model = section("Model")
_engine = section("Engine")
_sampling = section("Sampling")


@dataclass(frozen=True)
class EngineFlags:
    dtype: Annotated[str, _model("auto, float32, bfloat16 or float16.")] = "auto"
    quantization: Annotated[
        str | None, _model("A recipe's name, such as int8-w8a8:g32, or a recipe file.")
    ] = None
    calibration: Annotated[str | None, _model("A text file that GPTQ tunes the recipe on.")] = None
    weights: Annotated[str, _model("checkpoint, or random, which needs config.json alone.")] = "checkpoint"
    revision: Annotated[str | None, _model("A branch, tag or commit on the hub.")] = None
    language_model_only: Annotated[bool, _model("Leave out vision.", "--language-model-only")] = False
    hf_overrides: Annotated[str | None, _model("Values in place of those in config.json, as JSON.")] = None
    mm_processor_kwargs: Annotated[
        str | None, _model('Settings for images and video, as JSON: {"max_pixels": 1000000}.')
    ] = None
    pooler_config: Annotated[
        str | None, _model('For embeddings, as JSON: {"pooling_type": "MEAN", "normalize": true}.')
    ] = None
    tokenizer: Annotated[str | None, _model("Where to take the tokenizer from, if not the model.")] = None
    mesh: Annotated[str | None, _engine("Mesh sizes, such as expert=2,model=4.")] = None
    tensor_parallel_size: Annotated[int | None, _engine("Short for --mesh model=N.")] = None
    max_model_len: Annotated[int | None, _engine("The longest sequence.")] = None
    max_num_seqs: Annotated[int | None, _engine("The most sequences in a step.")] = None
    max_num_batched_tokens: Annotated[int | None, _engine("The most tokens in a step.")] = None
    block_size: Annotated[int | None, _engine("Tokens per page.")] = None
    num_blocks: Annotated[int | None, _engine("Pages per layer; by default from free memory.")] = None
    kv_cache_dtype: Annotated[str, _engine("auto, int8 or fp8.")] = "auto"
    enable_prefix_caching: Annotated[bool, _engine("Reuse the pages of prompts that begin alike.")] = True
    speculative_config: Annotated[
        str | None, _engine("ngram, mtp, an Eagle3 draft's folder or hub id, or the settings as JSON.")
    ] = None
    max_lora_rank: Annotated[int | None, _engine("Keep slots for adapters up to this rank.")] = None
    max_loras: Annotated[int | None, _engine("The most adapters in a step.")] = None
    logprobs_mode: Annotated[str, _engine("raw_logprobs, or processed_logprobs as sampled.")] = "raw_logprobs"
    reply_format: Annotated[str, _engine("The markup of thinking and tool calls, if not the template's.")] = (
        "auto"
    )
    backend: Annotated[str, _engine("auto, or xla for no native kernels.")] = "auto"

    def open(self, source: str, adapters: Iterable[str | None] = (), **changes: Any) -> "LLM":
        """With slots that fit these adapters, unless a flag sizes them."""
        from tpu_models.checkpoints.formats.peft import largest_rank
        from tpu_models.engine.llm import LLM

        if self.max_lora_rank is None:
            changes["max_lora_rank"] = max(map(largest_rank, filter(None, adapters)), default=None)
        return LLM(source, **self.arguments() | changes)

    def arguments(self) -> dict[str, Any]:
        """For `LLM`."""
        return asdict(self) | {
            "mesh": parse_mesh(self.mesh),
            "mm_processor_kwargs": parse_json(self.mm_processor_kwargs),
            "hf_overrides": parse_json(self.hf_overrides),
            "pooler_config": parse_json(self.pooler_config),
            "speculative_config": _speculation(self.speculative_config),
        }


@dataclass(frozen=True)
class SamplingFlags:
    max_tokens: Annotated[int | None, _sampling("The most new tokens; by default the model's, or 1024.")] = (
        None
    )
    temperature: Annotated[float | None, _sampling("0 is greedy; by default the model's, or 0.")] = None
    top_p: Annotated[float | None, _sampling("Keep the likeliest tokens up to this probability.")] = None
    top_k: Annotated[int | None, _sampling("Keep this many of the likeliest tokens.")] = None
    min_p: Annotated[float | None, _sampling("Keep tokens at least this likely beside the best.")] = None
    repetition_penalty: Annotated[float | None, _sampling("Above 1 discourages repeats.")] = None
    seed: Annotated[int | None, _sampling("Makes a sample repeatable.")] = None
    stop: Annotated[list[str] | None, _sampling("End at this text. May be repeated.")] = None
    ignore_eos: Annotated[bool, _sampling("Go on past the end token.", "--ignore-eos")] = False

    def params(self, llm: "LLM | None" = None) -> "SamplingParams":
        """Greedy unless the model or a flag asks for sampling. Without `llm`, this checks the flags."""
        from tpu_models.engine.requests.params import SamplingParams

        defaults = llm.frontend.defaults.sampling if llm else {}
        given = {name: value for name, value in asdict(self).items() if value is not None}
        samples = given.keys() & {"top_p", "top_k", "min_p"}
        params = SamplingParams(**{"max_tokens": defaults.get("max_tokens", 1024)} | given)
        return (
            params if samples or "temperature" in given.keys() | defaults else replace(params, temperature=0)
        )


def parse_mesh(text: str | None, tensor_parallel_size: int | None = None) -> dict[str, int] | None:
    if text is None:
        return None if tensor_parallel_size is None else {"model": tensor_parallel_size}
    if tensor_parallel_size is not None:
        raise ConfigError("Give --mesh or --tensor-parallel-size, not both.")
    try:
        return {name.strip(): int(size) for name, size in (part.split("=") for part in text.split(","))}
    except ValueError:
        raise ConfigError(f"--mesh takes sizes such as expert=2,model=4, not {text!r}.") from None


def parse_json(text: str | None) -> Any:
    try:
        return None if text is None else json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{text!r:.80} is not JSON: {error}.") from None


def _speculation(text: str | None) -> Any:
    if text is None or text.lstrip().startswith("{"):
        return parse_json(text)
    return {"method": text} if text in ("ngram", "mtp", "eagle3") else {"model": text}


def with_flag_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Show Typer the fields of each `EngineFlags` or `SamplingFlags` parameter as flags of their own."""
    own = inspect.signature(command).parameters
    groups = {name: p.annotation for name, p in own.items() if p.annotation in (EngineFlags, SamplingFlags)}
    flags = [p for name, p in own.items() if name not in groups]
    flags += [p for group in groups.values() for p in inspect.signature(group).parameters.values()]

    @functools.wraps(command)
    def run(**values: Any) -> None:
        for name, group in groups.items():
            values[name] = group(**{field.name: values.pop(field.name) for field in fields(group)})
        command(**values)

    run.__signature__ = inspect.Signature([p.replace(kind=p.KEYWORD_ONLY) for p in flags])  # type: ignore[attr-defined]
    run.__annotations__ = {p.name: p.annotation for p in flags}
    return run
