"""`tpu-models eval`."""

import json
import sys
from typing import Annotated

import typer

from tpu_models.cli.options import EngineFlags, Source
from weight_mapping.errors import ConfigError


def eval(
    engine: EngineFlags,
    model: Source,
    harness: Annotated[
        list[str] | None,
        typer.Argument(help="Any flags of `lm-eval run`, such as --tasks, --num_fewshot and --limit."),
    ] = None,
) -> None:
    """Run tasks of lm-evaluation-harness. Needs the eval extra."""
    if model.startswith("-") or not harness:
        raise ConfigError("Name the model and then the tasks, as in: tpu-models eval MODEL --tasks hellaswag")
    from tpu_models.evaluation.harness_model import backend

    backend()
    from lm_eval.__main__ import cli_evaluate

    # As `--model_args`, the flags are also recorded with the results.
    defaults = EngineFlags().arguments()
    given = {name: value for name, value in engine.arguments().items() if value != defaults[name]}
    arguments = json.dumps({"pretrained": model} | given)
    sys.argv = ["lm-eval", "run", "--model", "tpu-models", "--model_args", arguments, *harness]
    try:
        cli_evaluate()
    except (ValueError, FileNotFoundError, ConnectionError) as error:  # Such as an unknown task or data set.
        raise ConfigError(f"The harness stopped: {error}") from error
