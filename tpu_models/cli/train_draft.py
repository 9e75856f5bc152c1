"""`tpu-models train-draft`."""

import hashlib
import json
import math
import sys
from typing import Annotated, Any

import typer

from tpu_models.cli.options import EngineFlags, Source
from weight_mapping.errors import ConfigError, InputError

_MAX_HELD_OUT = 32


def _number(text: str, minimum: float, maximum: float | None = None) -> Any:
    return typer.Option(help=text, min=minimum, max=maximum)


def train_draft(
    model: Source,
    engine: EngineFlags,
    prompts: Annotated[str, typer.Option(help="A file of prompts: one a line, or JSON Lines.")],
    out: Annotated[str, typer.Option(help="The folder for the draft. A run resumes from what it holds.")],
    held_out: Annotated[
        str | None, typer.Option(help="Prompts to measure on. By default a few are taken out of --prompts.")
    ] = None,
    max_tokens: Annotated[int, _number("The longest answer.", 3)] = 256,
    temperature: Annotated[float, _number("Of the answers that are trained on.", 0)] = 0.0,
    draft_vocab_size: Annotated[int, _number("How many tokens the draft can propose.", 2)] = 8192,
    intermediate_size: Annotated[
        int | None, _number("The width of the draft's MLP; by default twice the hidden size.", 1, 2**17)
    ] = None,
    depth: Annotated[int, _number("How many drafting steps to train through.", 1, 8)] = 3,
    steps: Annotated[int | None, _number("Optimizer steps; by default three epochs.", 1)] = None,
    minutes: Annotated[float | None, _number("A limit on the time for the optimizer's steps.", 0.001)] = None,
    batch_tokens: Annotated[int, _number("Positions in each step.", 16, 2**20)] = 2048,
    learning_rate: Annotated[float, _number("Muon's, at its peak.", 1e-6, 1)] = 0.02,
    restart: Annotated[bool, typer.Option("--restart", help="Train anew, keeping the answers.")] = False,
) -> None:
    """Train an Eagle3 draft, for speculative decoding, on a model's own answers."""
    from tpu_models.cli.prompt_files import read_prompts
    from tpu_models.training.drafting.folder import DraftFolder
    from tpu_models.training.drafting.run import Plan, Run
    from weight_mapping.files import as_path

    if not all(math.isfinite(number) for number in (temperature, minutes or 0, learning_rate)):
        raise ConfigError("--temperature, --minutes and --learning-rate must be finite numbers.")
    lessons = read_prompts(prompts)
    tests = lessons[::16][:_MAX_HELD_OUT] if held_out is None else read_prompts(held_out)
    tested = {json.dumps(prompt, sort_keys=True) for prompt in tests}
    lessons = [prompt for prompt in lessons if json.dumps(prompt, sort_keys=True) not in tested]
    if not lessons:
        raise InputError(
            f"{prompts} has no prompts beside the held-out ones. A draft needs a thousand or more."
        )
    plan = Plan(
        max_tokens=max_tokens,
        temperature=temperature,
        draft_vocab_size=draft_vocab_size,
        intermediate_size=intermediate_size,
        depth=depth,
        steps=steps,
        minutes=minutes,
        batch_tokens=batch_tokens,
        learning_rate=learning_rate,
        restart=restart,
    )
    run = Run(
        plan, DraftFolder(as_path(out)), _identity(model, engine), lambda line: print(line, file=sys.stderr)
    )
    print(
        f"Saved the draft in {out}. On held-out prompts, {run(lambda: engine.open(model), lessons, tests)}."
    )


def _identity(source: str, engine: EngineFlags) -> dict[str, Any]:
    """Changes when the model's answers would, as when a fine-tune is saved over the last one."""
    from quantization import recipes
    from tpu_models.checkpoints.quantized.corpus import read_corpus
    from weight_mapping import files, folder, hub

    path = hub.locate(source, engine.revision, weights=False)
    config = folder.read_config(path)
    # A hub snapshot is named by its commit.
    stamps = (
        [] if hub.is_hub_id(source) else [files.modified(path / name) for name in folder.file_names(path)]
    )
    identity = {
        "name_or_path": source,
        "architectures": config.get("architectures") or [],
        "files": [path.name, *stamps],
        "loading": [engine.dtype, engine.quantization, engine.calibration, engine.weights],
    }
    # A file's name says nothing about what it holds now.
    if engine.quantization is not None and engine.quantization.partition(":")[0] not in recipes.NAMED:
        identity["recipe"] = recipes.resolve(engine.quantization).to_dict()
    if engine.calibration is not None:
        identity["calibration"] = hashlib.sha256(read_corpus(engine.calibration).encode()).hexdigest()
    if engine.kv_cache_dtype != "auto":
        identity["kv_cache_dtype"] = engine.kv_cache_dtype
    if engine.hf_overrides is not None:
        identity["hf_overrides"] = engine.arguments()["hf_overrides"]
    return identity
