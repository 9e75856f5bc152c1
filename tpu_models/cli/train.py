"""`tpu-models train`."""

import logging
import runpy
import sys
from enum import StrEnum
from typing import Annotated, Any

import typer

from tpu_models.cli.options import Source, parse_mesh, section
from weight_mapping.errors import ConfigError

_model = section("Model")
_run = section("Run")
_method = section("DPO and GRPO")


class Method(StrEnum):
    sft = "sft"
    dpo = "dpo"
    grpo = "grpo"


def train(
    method: Annotated[Method, typer.Argument(help="Learn from demonstrations, preferences or rewards.")],
    model: Source,
    data: Annotated[str, typer.Option(help="A JSON Lines, JSON, CSV or Parquet file.")],
    output_dir: Annotated[str, typer.Option(help="The folder for the result. A run resumes from it.")],
    eval_data: Annotated[
        str | None, typer.Option("--eval-data", "--eval-dataset", help="Held-out rows.")
    ] = None,
    lora_rank: Annotated[int | None, _model("Train adapters of this rank, and not every weight.")] = None,
    lora_alpha: Annotated[float | None, _model("Adapters are scaled by this over the rank.")] = None,
    lora_targets: Annotated[str | None, _model("Layer names with commas between; by default all.")] = None,
    dtype: Annotated[str, _model("auto, float32 or bfloat16.")] = "auto",
    quantization: Annotated[str | None, _model("A recipe's name or file, for the frozen weights.")] = None,
    revision: Annotated[str | None, _model("A branch, tag or commit on the hub.")] = None,
    tokenizer: Annotated[str | None, _model("Where to take the tokenizer from, if not the model.")] = None,
    mesh: Annotated[str | None, _model("Mesh sizes, such as data=2,model=4.")] = None,
    fsdp: Annotated[bool, _model("Also split the weights over the batch's devices.", "--fsdp")] = False,
    max_steps: Annotated[int | None, _run("Optimizer steps, in place of epochs.")] = None,
    num_train_epochs: Annotated[float | None, _run("Passes over the data; by default 3.")] = None,
    learning_rate: Annotated[float | None, _run("By default 1e-4 for adapters, and else TRL's.")] = None,
    lr_scheduler_type: Annotated[str | None, _run("constant (the default), linear or cosine.")] = None,
    warmup_steps: Annotated[int | None, _run("Steps over which the rate rises from 0.")] = None,
    weight_decay: Annotated[float | None, _run("AdamW's; by default 0.")] = None,
    max_grad_norm: Annotated[float | None, _run("Clip the gradient to this norm; by default 1.")] = None,
    batch_size: Annotated[int | None, _run("Examples or prompts in a step; by default 8.")] = None,
    gradient_accumulation_steps: Annotated[int | None, _run("Multiplies the batch size.")] = None,
    gradient_checkpointing: Annotated[
        bool, _run("Compute each layer again, to save memory.", "--gradient-checkpointing")
    ] = False,
    max_length: Annotated[int | None, _run("The most tokens of an example; by default 1024.")] = None,
    seed: Annotated[int, _run("For the order of the data, the adapters and the samples.")] = 0,
    save_steps: Annotated[int | None, _run("Steps between checkpoints; by default 50.")] = None,
    eval_steps: Annotated[int | None, _run("Steps between evaluations; by default --save-steps.")] = None,
    logging_steps: Annotated[int | None, _run("Steps between lines in a log; by default 10.")] = None,
    beta: Annotated[float | None, _method("The pull to the reference: 0.1 for DPO, 0 for GRPO.")] = None,
    reward: Annotated[
        list[str] | None, _method("A reward function, as FILE.py:NAME. May be repeated.")
    ] = None,
    num_generations: Annotated[int | None, _method("Completions of each prompt; by default 8.")] = None,
    max_completion_length: Annotated[int | None, _method("In tokens; by default 64.")] = None,
    temperature: Annotated[float | None, _method("For sampling; by default 1.")] = None,
    loss_type: Annotated[str | None, _method("For GRPO: dapo (the default), grpo or dr_grpo.")] = None,
) -> None:
    """Fine-tune a model, or adapters on it, with SFT, DPO or GRPO."""
    flags = {name: value for name, value in locals().items() if value is not None}
    import tpu_models as tm
    from quantization.text import local_path
    from tpu_models.training.tuning import trainers
    from tpu_models.training.tuning.settings import Settings

    trainers.require_extra()
    # Orbax gives the root logger a handler if it has none, which would print each of our warnings twice.
    logging.getLogger().addHandler(logging.NullHandler())
    grpo_flags = ("reward", "num_generations", "max_completion_length", "temperature", "loss_type")
    own = {name: flags[name] for name in ("beta", *grpo_flags) if name in flags}
    for name in own:
        if method == "sft" or (method == "dpo" and name != "beta"):
            raise ConfigError(f"--{name.replace('_', '-')} does not apply to {method}.")
    if method == "grpo":
        if not reward:
            raise ConfigError("GRPO needs a reward function: --reward FILE.py:NAME.")
        own["reward_funcs"] = [_reward_function(each) for each in own.pop("reward")]
    if lora_rank is None and (lora_alpha is not None or lora_targets is not None):
        raise ConfigError("--lora-alpha and --lora-targets need --lora-rank.")
    options = {name: flags.get(name) for name in Settings.__dataclass_fields__} | {"eval_dataset": eval_data}
    Settings.of(options)  # Mistakes are refused before the weights are read.
    for file in (data, eval_data):
        if file is not None and not local_path(file).is_file():
            raise ConfigError(f"There is no file {file}.")

    loaded = tm.load(model, dtype, quantization, parse_mesh(mesh), revision=revision, fsdp=fsdp)
    if lora_rank is not None:
        targets = lora_targets or "all-linear"
        names = [name.strip() for name in targets.split(",")] if "," in targets else targets
        tm.add_lora(loaded, lora_rank, names, lora_alpha, seed)
    run = getattr(trainers, method)(loaded, data, **options, **own)
    print(f"Saved the {'adapter' if lora_rank else 'model'} in {output_dir}, after {len(run.history)} steps.")


def _reward_function(text: str) -> Any:
    """Errors in the user's own code keep their traceback."""
    from quantization.text import local_path

    file, _, name = text.rpartition(":")
    if not file or not local_path(file).is_file():
        raise ConfigError(f"--reward takes FILE.py:NAME, with a file that exists, not {text!r}.")
    path = local_path(file).resolve()
    sys.path.append(str(path.parent))  # It may import its neighbours.
    try:
        found = runpy.run_path(str(path)).get(name)
    except (SyntaxError, ModuleNotFoundError) as error:
        raise ConfigError(f"--reward {text}: {error}.") from None
    if not callable(found):
        raise ConfigError(f"{file} defines no function `{name}`.")
    return found
