"""The answer of `tpu-models plan`."""

import contextlib
import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from tpu_models import sharding
from tpu_models.checkpoints.load import open_model
from tpu_models.checkpoints.meshes import bytes_per_device
from tpu_models.engine.settings import Settings
from tpu_models.kernels.base import Backend
from tpu_models.kernels.select import choose_backend
from tpu_models.kernels.tpu import chips
from tpu_models.kernels.tpu.backend import TpuBackend
from tpu_models.kernels.xla import XlaBackend
from tpu_models.layers.decoder import CausalLM
from tpu_models.planning import libtpu, slices, traffic
from tpu_models.planning.compiling import Program, TooLarge, compile_head, compile_step
from tpu_models.planning.deployment import Deployment, abstract_mesh
from tpu_models.planning.lowering import Lowered, lower_step
from weight_mapping import hub
from weight_mapping.errors import ConfigError

PROGRAMS: dict[str, Callable[[Deployment], tuple[Program, str]]] = {
    "decode": lambda deployment: compile_step(deployment, deployment.settings.max_num_seqs),
    "prefill": lambda deployment: compile_step(deployment, deployment.settings.max_num_batched_tokens),
    "head": compile_head,
}
_RECIPES = ("int8", "int4")
"""From the most faithful to the smallest."""


@dataclass(frozen=True)
class Plan:
    tpu: str
    chips: int
    fits: bool
    mesh: dict[str, int]
    backend: str
    memory_bytes_per_chip: int
    weight_bytes_per_chip: int
    kv_cache_bytes_per_chip: int = 0
    kv_cache_tokens: int = 0
    """On the whole slice, if every layer keeps every token. Windows and chunks keep fewer."""
    recurrent_states: int = 0
    """On the whole slice. Their bytes count among the cache's."""
    max_model_len: int = 0
    decode_tokens_per_second_bound: float | None = None
    """For one sequence, if reading the weights were all that took time."""
    smallest_slice: str | None = None
    """Where the model does not fit: the smallest slice of these chips that it does."""
    recipe: str | None = None
    """Where it does not fit: the most faithful recipe with which it does."""
    lowered: dict[str, Lowered] | None = None
    compiled: dict[str, Program] | None = None
    compiler_error: str | None = None
    hlo: str = field(default="", repr=False)
    """Of the first program: the compiler's HLO, or StableHLO if it was only lowered."""

    def to_dict(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if name != "hlo"}


def plan(
    source: hub.Source,
    tpu: str,
    settings: Settings | None = None,
    *,
    mesh: sharding.Sizes | None = None,
    backend: str = "auto",
    lower: bool = False,
    compile: Sequence[str] = (),
    **loading: Any,
) -> Plan:
    """`settings`, `mesh`, `backend` and `loading` are as for `LLM`. `compile` names some `PROGRAMS`."""
    target = slices.find(tpu)
    settings = settings or Settings()
    if backend not in ("auto", "tpu", "xla"):
        raise ConfigError(f"On a TPU `backend` must be auto, tpu or xla, not {backend!r}.")
    if backend == "tpu" and target.chip.generation < chips.FIRST_WITH_KERNELS:
        raise ConfigError(
            f"The native TPU kernels cannot be used: {chips.why_no_kernels(target.chip.generation)}"
        )
    native = backend != "xla" and target.chip.generation >= chips.FIRST_WITH_KERNELS
    if lower and native and (reason := chips.why_no_kernels(target.chip.generation)):
        raise ConfigError(
            f"The TPU kernels cannot be lowered: {reason}. `pip install tokamax==0.0.18` is enough for this, "
            "and `--backend xla` lowers without it."
        )
    devices = libtpu.devices_of(target) if compile else None

    def abstract(**changes: Any) -> CausalLM:
        return open_model(source, weights="abstract", **loading | changes).model

    model = abstract()
    on: Any = abstract_mesh(model, target, mesh)
    kernels: Backend = TpuBackend(chip=target.chip) if native else XlaBackend("tpu")
    if devices:
        on = sharding.make_mesh(on.shape, devices)
        kernels = choose_backend(backend, on)
    deployment = Deployment.of(model, target, on, kernels, settings)
    each = target.chip.devices
    result = Plan(
        tpu=target.name,
        chips=target.chips,
        fits=deployment.fits(),
        mesh=dict(on.shape),
        backend=kernels.name,
        memory_bytes_per_chip=each * target.chip.memory,
        weight_bytes_per_chip=each * deployment.weight_bytes,
    )
    if not result.fits:
        return _with_remedies(result, deployment, mesh, model, abstract)
    deployment = deployment.fitted()
    settings = deployment.settings
    result = replace(
        result,
        kv_cache_bytes_per_chip=each * deployment.pool_bytes(),
        kv_cache_tokens=sharding.attention_ranks(on) * settings.num_blocks * settings.block_size,
        recurrent_states=sharding.attention_ranks(on) * settings.num_states,
        max_model_len=settings.max_model_len,
        decode_tokens_per_second_bound=round(
            target.chip.bandwidth / traffic.weight_bytes(deployment.model, on.shape), 1
        ),
    )
    result = _with_lowered(result, deployment) if lower else result
    return _with_programs(result, deployment, compile) if compile else result


def _with_lowered(result: Plan, deployment: Deployment) -> Plan:
    decode, text = lower_step(deployment, deployment.settings.max_num_seqs)
    prefill, _ = lower_step(deployment, deployment.settings.max_num_batched_tokens)
    fits = not decode.problems and not prefill.problems
    return replace(result, fits=fits, lowered={"decode": decode, "prefill": prefill}, hlo=text)


def _with_programs(result: Plan, deployment: Deployment, names: Sequence[str]) -> Plan:
    try:
        compiled = {name: PROGRAMS[name](deployment) for name in names}
    except TooLarge as error:
        return replace(result, fits=False, compiler_error=str(error))
    programs = {name: program for name, (program, _) in compiled.items()}
    return replace(result, compiled=programs, hlo=compiled[names[0]][1])


def _with_remedies(
    result: Plan,
    tried: Deployment,
    given: sharding.Sizes | None,
    model: CausalLM,
    abstract: Callable[..., CausalLM],
) -> Plan:
    """A recipe must fit on the mesh that was `given`. Another slice takes its own."""

    def fits(model: CausalLM, target: slices.Slice, sizes: sharding.Sizes | None = None) -> bool:
        mesh = abstract_mesh(model, target, sizes)
        light = bytes_per_device(model, mesh.shape) < target.chip.memory  # Much quicker than the rest.
        return light and Deployment.of(model, target, mesh, tried.backend, tried.settings).fits()

    with _quiet():
        smallest = next((each.name for each in slices.of(tried.slice.chip) if fits(model, each)), None)
        fitting = (name for name in _RECIPES if fits(abstract(quantization=name), tried.slice, given))
        recipe = next(fitting, None)
    return replace(result, smallest_slice=smallest, recipe=recipe)


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Notices about what the user did not ask for would only confuse."""
    log = logging.getLogger("tpu_models")
    before = log.disabled
    log.disabled = True
    try:
        yield
    finally:
        log.disabled = before
