"""Looking inside a model, and changing what it computes, by the paths of its modules."""

import functools
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from tpu_models.checkpoints.variables import modules
from tpu_models.interpret import probes
from tpu_models.interpret.paths import matching
from weight_mapping.errors import ConfigError, InputError


def capture(
    model: Any,
    patterns: str | Iterable[str],
    *inputs: Any,
    edits: Mapping[str, Any] | None = None,
    **named: Any,
) -> tuple[jax.Array, dict[str, Any]]:
    """Run `model(*inputs, **named)`. Returns the logits, and the value at each path that a pattern matches.

    A module's path stands for its output. An attention layer also has `.weights`, and a layer's `experts`
    have `.chosen` and `.weights`. In a pattern, `*` is any one part of a path and `**` any number of them.
    A pattern that ends in `.input` stands for a module's first argument.
    A module that runs more than once gives a tuple. `edits` are as in `intervene`, and apply first.
    """
    edits = {} if edits is None else edits
    if not isinstance(edits, Mapping) or not isinstance(patterns, Iterable):
        raise ConfigError("Patterns are a list of strings, and edits a dict from a pattern to a function.")
    twin = jax.tree.map(lambda leaf: leaf, model)  # Probes go on new modules around the same arrays.
    owners: dict[str, Any] = modules(twin)
    sites = {
        f"{path}.{point}".rstrip("."): (path, point)
        for path, module in owners.items()
        for point in probes.points(module)
        if path
    }
    wanted = [patterns] if isinstance(patterns, str) else list(patterns)
    outputs = [site for site, (_, point) in sites.items() if point != probes.INPUT]
    matches = {
        pattern: matching(pattern, sites if str(pattern).endswith(f".{probes.INPUT}") else outputs)
        for pattern in (*wanted, *edits)
    }
    kept = dict.fromkeys(site for pattern in wanted for site in matches[pattern])
    changes = defaultdict(list)
    for pattern, edit in edits.items():
        for site in matches[pattern]:
            changes[site].append(edit)
    reached = set()

    def hook(site: str, value: Any) -> Any:
        reached.add(site)
        return functools.reduce(functools.partial(_edited, site), changes.get(site, ()), value)

    for site in (*kept, *changes):
        path, point = sites[site]
        for outer in (path.rsplit(".", depth)[0] for depth in range(path.count(".") + 1)):
            if not hasattr(owners[outer], "probe"):
                owners[outer].probe = probes.Probe()
        probes.attach(owners[path], point, functools.partial(hook, site), site in kept)

    logits = twin(*inputs, **named)
    if idle := [pattern for pattern, found in matches.items() if reached.isdisjoint(found)]:
        raise InputError(
            f"Nothing that {idle[0]!r} matches ran on these inputs. A vision tower needs pixels."
        )
    seen = {site: probes.seen(owners[sites[site][0]], sites[site][1]) for site in kept if site in reached}
    return logits, {site: calls if calls[1:] else calls[0] for site, calls in seen.items()}


def intervene(model: Any, edits: Mapping[str, Any], *inputs: Any, **named: Any) -> jax.Array:
    """The logits of `model(*inputs, **named)`, with other values at the paths that the patterns match.

    An edit is a function of the value, or an array to put in its place. The result is broadcast to the
    value's shape and cast to its dtype. Paths and patterns are as in `capture`. The model is not changed.
    """
    return capture(model, (), *inputs, edits=edits, **named)[0]


def _edited(site: str, value: Any, edit: Any) -> Any:
    new = edit(value) if callable(edit) else edit
    if not isinstance(value, jax.Array):  # A user's module may return anything.
        return new
    try:
        return jnp.broadcast_to(jnp.asarray(new).astype(value.dtype), value.shape)
    except (TypeError, ValueError):
        given = list(new.shape) if hasattr(new, "shape") else type(new).__name__
        raise InputError(
            f"The edit of {site} gives {given}, where an array {list(value.shape)} is needed."
        ) from None
