"""Wiring a frontend and an engine together from the arguments of `LLM`."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any

from jax.sharding import Mesh

from tpu_models.checkpoints.checkpoint import Opened
from tpu_models.checkpoints.formats.peft import linear_shapes
from tpu_models.checkpoints.load import open_model
from tpu_models.checkpoints.meshes import default_mesh
from tpu_models.distributed import hosts
from tpu_models.engine.device import weights as serving
from tpu_models.engine.device.encoder import Encoder
from tpu_models.engine.device.horizons import Horizons
from tpu_models.engine.device.kernels import checked
from tpu_models.engine.device.lora import AdapterSlots
from tpu_models.engine.device.runner import Runner
from tpu_models.engine.device.speculation.config import SpeculativeConfig
from tpu_models.engine.device.speculation.speculator import Speculator
from tpu_models.engine.device.steering import Steering
from tpu_models.engine.engine import Engine
from tpu_models.engine.frontend.frontend import Frontend
from tpu_models.engine.frontend.generation_config import Defaults
from tpu_models.engine.frontend.multimodal import Attacher
from tpu_models.engine.frontend.pooler_config import checked_options
from tpu_models.engine.frontend.pooling import Pooler
from tpu_models.engine.frontend.replies.registry import check_format_name
from tpu_models.engine.frontend.taps import Taps
from tpu_models.engine.frontend.tokenizer import Tokenizer
from tpu_models.engine.requests.params import check_number
from tpu_models.engine.settings import Settings
from tpu_models.kernels.records import keep_compilations
from tpu_models.kernels.select import choose_backend, takes_a_mesh
from tpu_models.layers.decoder import CausalLM
from tpu_models.sharding import make_mesh
from weight_mapping import hub
from weight_mapping.errors import ConfigError


@dataclass(frozen=True)
class Options:
    """The arguments of `LLM` that are neither sizes nor those of `load`."""

    mesh: Any
    tensor_parallel_size: int | None
    backend: str
    tokenizer: str | os.PathLike[str] | None
    speculative_config: Mapping[str, Any] | None
    mm_processor_kwargs: Mapping[str, Any] | None
    reply_format: str
    pooler_config: Mapping[str, Any] | None
    taps: Sequence[str] | None
    seed: int | None


def build(
    source: hub.Source | CausalLM, loading: Mapping[str, Any], settings: Settings, options: Options
) -> tuple[Frontend, Engine]:
    """Whatever can be refused from headers and configs is refused before the weights are read."""
    speculation = None
    if options.speculative_config is not None:
        speculation = SpeculativeConfig.of(options.speculative_config)
    check_format_name(options.reply_format)
    pooling = checked_options(options.pooler_config)
    model, opened, mesh = _open(source, loading, options)
    pooler = Pooler(model, pooling)
    taps = Taps(options.taps, len(model.layers), model.config.hidden_size)
    if speculation:
        pooler.check_task("generate")
    backend = choose_backend(options.backend, mesh, exact=model.embed_tokens.dtype == "float32")
    settings = settings.for_model(model.config, model.embed_tokens.dtype.name, backend)
    backend = checked(backend, model, settings, mesh)
    folder = model.origin.folder if model.origin else None
    defaults = Defaults.read(folder, model.origin.config if model.origin else {})
    if options.tokenizer is not None:
        folder = hub.locate(options.tokenizer, None, weights=False)
    tokenizer = Tokenizer(folder)
    attacher = Attacher(model, tokenizer, options.mm_processor_kwargs)
    if attacher.processor:
        attacher.processor.step_tokens = settings.max_num_batched_tokens
    adaptable = linear_shapes(model) if settings.max_lora_rank else {}
    draft = speculation.open_draft(model, backend.policy, opened) if speculation else None

    if opened is None:
        model = serving.snapshot(model, backend, mesh)
    else:
        model = serving.load_for_serving(opened, backend, mesh)
    tokenizer.wait()
    speculator = None
    if speculation:
        speculator = Speculator(speculation, model, draft, backend, mesh)
        max_drafts = speculation.max_drafts
        settings = replace(settings, max_drafts=max_drafts, lookahead=max_drafts if draft else 0)
    encoder = Encoder(attacher.processor, mesh) if attacher.processor else None
    slots = AdapterSlots(model, adaptable, settings, mesh) if settings.max_lora_rank else None
    horizons = Horizons(settings.short_length) if settings.short_length else None
    runner = Runner(
        model, backend, mesh, settings, [each for each in (encoder, horizons, slots) if each], speculator
    )

    frontend = Frontend(
        tokenizer,
        attacher,
        defaults,
        pooler,
        taps,
        max_length=runner.settings.max_model_len,
        vocab_size=model.config.vocab_size,
        reply_format=options.reply_format,
        seed=options.seed,
        read_adapter=slots.read if slots else None,
        timed_grammars=not hosts.spans_hosts(mesh),  # The hosts' clocks would disagree.
    )
    engine = Engine(runner, frontend.open_completions)
    if taps.blocks:
        engine.set_taps(tuple(block + 1 for block in taps.blocks.values()))
        engine.add_input(Steering(taps.blocks, taps.width))
    return frontend, engine


def _open(
    source: hub.Source | CausalLM, loading: Mapping[str, Any], options: Options
) -> tuple[CausalLM, Opened | None, Mesh | None]:
    """The model, its checkpoint if the weights are still to be read, and its mesh."""
    sizes = options.mesh
    if options.tensor_parallel_size is not None:
        check_number("tensor_parallel_size", options.tensor_parallel_size, Integral, 1)
        if sizes is not None:
            raise ConfigError("Give `mesh` or `tensor_parallel_size`, not both.")
        sizes = {"model": options.tensor_parallel_size}
    if loading["weights"] == "abstract":
        raise ConfigError('An abstract model cannot generate. Use weights="checkpoint" or "random".')
    keep_compilations()
    mesh = make_mesh(sizes)
    if isinstance(source, CausalLM):
        for name, value in loading.items():
            if value not in (None, False, "auto", "checkpoint"):
                raise ConfigError(
                    f"`{name}` applies while loading: give it to `load`, or give `LLM` the source."
                )
        return source, None, mesh or serving.mesh_of(source)
    opened = open_model(source, **loading)
    if mesh is None and takes_a_mesh(options.backend):
        mesh = default_mesh(opened.model)
    return opened.model, opened, mesh
