"""The way into lm-evaluation-harness, which the base install lacks."""

from importlib.util import find_spec
from typing import Any

from weight_mapping.errors import ConfigError


def harness_model(pretrained: Any, **options: Any) -> Any:
    """A `model` for `lm_eval.simple_evaluate`. It tokenizes, truncates and stops as the `hf` backend does.

    Args:
        pretrained: A hub id or a folder. Or a live model, of which it takes a snapshot. Or an `LLM`, whose
            `update_weights` it follows.
        options: The arguments of `LLM`, and these of the `hf` backend: `peft`, `max_length`, `add_bos_token`,
            `prefix_token_id`, `chat_template_args`, `enable_thinking` and `think_end_token`.
    """
    return backend()(pretrained, **options)


def backend() -> Any:
    """The class, which the harness knows as `tpu-models` from then on."""
    if not find_spec("lm_eval"):
        raise ConfigError(
            "Evaluating needs lm-evaluation-harness, from the eval extra: pip install '.[eval]'."
        )
    from tpu_models.evaluation.harness import HarnessModel

    return HarnessModel
