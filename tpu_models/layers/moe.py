"""The parts of a mixture of experts. Each architecture decides how its tokens are routed."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.sharding import AbstractMesh, PartitionSpec

from tpu_models import sharding
from tpu_models.kernels.dense import einsum
from tpu_models.layers.config import DecoderConfig
from tpu_models.layers.linear import GroupedLinear
from tpu_models.layers.mlp import ACTIVATIONS
from tpu_models.layers.params import Init, Spec, axes_of
from tpu_models.layers.remat import watched

_WIDE = 4096
"""Experts at least this wide are sliced over the `model` axis, as a dense layer is."""
_SLAB = 16384
"""The most rows that a device with a share of the experts holds at once."""
_ROWS = 8


class Router(nnx.Module):
    """Float32 logits over the experts. It is no `Linear`, so that no recipe quantizes it."""

    def __init__(self, config: DecoderConfig, init: Init, experts: int, *, bias: bool = False) -> None:
        self.weight = init((experts, config.hidden_size), Spec((None, "embed"), exact=True))
        self.bias = init((experts,), Spec((None,), "zeros", exact=True)) if bias else None

    def __call__(self, x: jax.Array) -> jax.Array:
        logits = einsum("...d,ed->...e", x.astype(jnp.float32), self.weight[...].astype(jnp.float32))
        return logits if self.bias is None else logits + self.bias[...]


class Experts(nnx.Module):
    """Gated MLPs, each of which computes only the tokens that chose it."""

    may_send = False
    """Whether tokens may be sent to their experts alone. That takes a loop, which has no gradient."""

    def __init__(
        self, config: DecoderConfig, init: Init, count: int, width: int, *, bias: bool = False
    ) -> None:
        experts = ("expert" if width >= _WIDE else "narrow_expert", count)
        outer = ("embed", config.hidden_size)
        inner = ("mlp", width)
        self.gate_proj = GroupedLinear(init, experts, outer, inner, bias=bias)
        self.up_proj = GroupedLinear(init, experts, outer, inner, bias=bias)
        self.down_proj = GroupedLinear(init, experts, inner, outer, bias=bias)
        self.count = count
        self.width = width
        self.activation = config.hidden_act

    def prepare_for_serving(self) -> None:
        """An engine calls this on its own copy of the model."""
        self.may_send = True

    def __call__(
        self, x: jax.Array, chosen: jax.Array, weights: jax.Array, live: jax.Array | None = None
    ) -> jax.Array:
        """The weighted sum over each token's experts. `chosen` and `weights` are `[..., top_k]`."""
        if live is not None:
            # Padding sorts after the last expert, where nothing computes it.
            chosen = jnp.where(live[..., None], chosen, self.count)
            weights = weights * live[..., None]
        mesh = sharding.mesh_under(x)
        if mesh is not None and not any(map(watched, (self.gate_proj, self.up_proj, self.down_proj))):
            return _mix_on_mesh(self, x, chosen, weights, mesh)
        return _mix(self, x, chosen, weights, self.count)

    def weighted(self, rows: jax.Array, sizes: jax.Array, weights: jax.Array) -> jax.Array:
        return self.compute(rows, sizes) * weights

    def compute(self, rows: jax.Array, sizes: jax.Array) -> jax.Array:
        return self.down_proj(self.activate(self.gate_proj(rows, sizes), self.up_proj(rows, sizes)), sizes)

    def activate(self, gate: jax.Array, up: jax.Array) -> jax.Array:
        return ACTIVATIONS[self.activation](gate) * up


def _sort(chosen: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
    """The order that sorts the choices by expert, and how many each expert has."""
    sizes = jnp.sum(chosen.reshape(-1, 1) == jnp.arange(count), axis=0, dtype=jnp.int32)
    return jnp.argsort(chosen.ravel(), stable=True), sizes


def _mix(experts: Experts, x: jax.Array, chosen: jax.Array, weights: jax.Array, count: int) -> jax.Array:
    order, sizes = _sort(chosen, count)
    rows = x.reshape(-1, x.shape[-1])[order // chosen.shape[-1]]
    rows = experts.weighted(rows, sizes, weights.ravel()[order, None])
    return rows[jnp.argsort(order)].reshape(*chosen.shape, -1).sum(-2).astype(x.dtype)


def _mix_in_slabs(
    experts: Experts, x: jax.Array, chosen: jax.Array, weights: jax.Array, count: int
) -> jax.Array:
    """`_mix` where most choices are other devices' experts. Those sort last, in slabs that are skipped."""
    order, sizes = _sort(chosen, count)
    height = min(_SLAB, -(-2 * len(order) * count // experts.count))
    order = jnp.pad(order, (0, -len(order) % height))
    ends = jnp.cumsum(sizes)
    x_TD = x.reshape(-1, x.shape[-1])

    def add(total: jax.Array, start: jax.Array) -> jax.Array:
        picked = lax.dynamic_slice_in_dim(order, start, height)
        scales = jnp.where(start + jnp.arange(height) < ends[-1], weights.ravel()[picked], 0)
        tokens = picked // chosen.shape[-1]
        own = jnp.diff(jnp.clip(ends - start, 0, height), prepend=0)
        return total.at[tokens].add(experts.weighted(x_TD[tokens], own, scales[:, None]))

    @jax.checkpoint
    def visit(total: jax.Array, start: jax.Array) -> tuple[jax.Array, None]:
        return lax.cond(start < ends[-1], add, lambda total, _: total, total, start), None

    total, _ = lax.scan(visit, jnp.zeros(x_TD.shape, jnp.float32), jnp.arange(0, len(order), height))
    return total.reshape(x.shape).astype(x.dtype)


def _mix_by_sending(
    experts: Experts,
    x_TD: jax.Array,
    chosen: jax.Array,
    weights: jax.Array,
    count: int,
    by_expert: sharding.Split,
    peers: sharding.Split,
    capacity: int,
) -> jax.Array:
    """Each choice goes to the peer that holds its expert, and the result comes back.

    A round carries `capacity` rows between any two peers. Uneven routing takes more rounds.
    """
    peer_count = lax.axis_size(peers)
    top_k = chosen.shape[-1]
    # Devices that hold the same tokens each send only to the peers in their own line of the mesh.
    lines = lax.axis_size(by_expert) // peer_count
    owner = chosen // count
    peer = jnp.where(owner % lines == lax.axis_index(by_expert) % lines, owner // lines, peer_count)
    order, loads = _sort(peer, peer_count)
    firsts = jnp.cumsum(loads) - loads
    exchange = partial(lax.all_to_all, axis_name=peers, split_axis=0, concat_axis=0, tiled=True)

    def send(number: jax.Array, total: jax.Array) -> jax.Array:
        place = number * capacity + jnp.arange(capacity)
        used = (place < loads[:, None]).ravel()
        picked = order.at[firsts[:, None] + place].get(mode="clip").ravel()
        tokens = picked // top_k
        expert = jnp.where(used, chosen.ravel()[picked] % count, count)
        rows, expert, scale = exchange((x_TD[tokens], expert, weights.ravel()[picked] * used))
        results = exchange(_mix(experts, rows, expert[:, None], scale[:, None], count))
        return total.at[tokens].add(results.astype(jnp.float32))

    rounds = lax.pmax(-(-loads.max() // capacity), jax.sharding.get_abstract_mesh().axis_names)
    return lax.fori_loop(0, rounds, send, jnp.zeros(x_TD.shape, jnp.float32)).astype(x_TD.dtype)


def _capacity(choices: int, shares: int) -> int:
    """Twice what one device sends to another if routing is even, in whole tiles of rows."""
    return -(-2 * choices // shares // _ROWS) * _ROWS


@partial(jax.jit, static_argnames="mesh")
def _mix_on_mesh(
    experts: Experts, x: jax.Array, chosen: jax.Array, weights: jax.Array, mesh: AbstractMesh
) -> jax.Array:
    """Tokens travel and weights stay. A device gathers its peers' tokens, unless sending moves fewer."""
    sizes = mesh.shape
    structure = jax.tree.structure(experts)
    by_expert, by_width, _ = sharding.splits(
        sizes, axes_of(experts.down_proj.weight), (experts.count, experts.width, x.shape[-1])
    )
    (by_token,) = sharding.splits(sizes, ("batch",), x.shape[:1])
    peers = tuple(name for name in by_expert if name in by_token)
    summed = tuple(name for name in (*by_expert, *by_width) if name not in peers)
    count = experts.count // sharding.shards(sizes, by_expert)
    parts = []
    partitions = []
    for variable in jax.tree.leaves(experts, is_leaf=lambda node: isinstance(node, nnx.Variable)):
        value = sharding.align_groups(sizes, axes_of(variable), variable.get_value())
        parts += jax.tree.leaves(value)
        partitions += sharding.part_partitions(sizes, axes_of(variable), value)

    def on_device(parts: list[jax.Array], routed: Any) -> jax.Array:
        share = jax.tree.unflatten(structure, parts)
        share.down_proj.split = by_width
        x, chosen, weights = routed
        capacity = _capacity(chosen.size, experts.count // count)
        if share.may_send and peers and x.ndim == 2 and capacity < len(x):
            y = _mix_by_sending(share, x, chosen, weights, count, by_expert, peers, capacity)
            return lax.psum(y, summed) if summed else y
        x, chosen, weights = lax.all_gather(routed, peers, tiled=True) if peers else routed
        chosen -= lax.axis_index(by_expert) * count if by_expert else 0
        here = (chosen >= 0) & (chosen < count)
        mix = _mix_in_slabs if by_expert and chosen.size > _SLAB else _mix
        y = mix(share, x, jnp.where(here, chosen, count), weights * here, count)
        y = lax.psum_scatter(y, peers, tiled=True) if peers else y
        return lax.psum(y, summed) if summed else y

    parts_of_row = sharding.sequence_shards(x) if x.ndim == 3 else 1
    tokens = PartitionSpec(by_token or None, "sequence" if parts_of_row > 1 else None)
    routed = tuple(sharding.pad_tokens(each, parts_of_row) for each in (x, chosen, weights))
    run = jax.shard_map(
        on_device, mesh=mesh, in_specs=(partitions, tokens), out_specs=tokens, check_vma=False
    )
    return run(parts, routed)[:, : x.shape[1]]
