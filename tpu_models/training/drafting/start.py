"""Where training starts: whitened coordinates, and weights that already predict and copy."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from tpu_models.checkpoints.variables import variables
from tpu_models.layers.params import Init
from tpu_models.models.eagle3 import Eagle3, Eagle3Config
from tpu_models.training.drafting.examples import Rows

Parameters = dict[str, Any]

_ATTENTION = "layers.0.self_attn.{}_proj.weight"
_MLP = "layers.0.mlp.{}_proj.weight"


class Basis(NamedTuple):
    """What training holds fixed. A few directions dominate a target's states, so weights are learnt on
    whitened ones, and `assemble` folds the whitening in."""

    taps: Any
    """`[n, H, H]`, the whitening of each tap."""
    embedding: Any
    head: Any
    """The draft's: the target's rows, whitened."""
    teacher: Any
    """The target's rows as they are."""
    ids: Any
    """The target's id of each draft token, in rising order."""


def assemble(config: Eagle3Config, parameters: Parameters, basis: Basis) -> Eagle3:
    """The draft that these parameters stand for."""
    width = config.hidden_size
    weights = dict(parameters)
    by_tap = weights["fc.weight"].reshape(width, -1, width)
    weights["fc.weight"] = jnp.concatenate([by_tap[:, n] @ each for n, each in enumerate(basis.taps)], axis=1)
    for name in map(_ATTENTION.format, "qkv"):
        token, hidden = jnp.split(weights[name], 2, axis=1)
        weights[name] = jnp.concatenate([token @ basis.embedding, hidden], axis=1)
    weights["layers.0.input_layernorm.weight"] = jnp.ones(width)
    weights |= {"lm_head.weight": basis.head, "d2t": basis.ids - jnp.arange(len(basis.ids))}
    draft = Eagle3(config, Init(jnp.dtype(jnp.float32)))
    for path, (_, variable) in variables(draft).items():
        variable.set_value(weights[path])
    return draft


def vocabulary(answers: Iterable[np.ndarray], size: int, total: int) -> tuple[np.ndarray, np.ndarray]:
    """The ids of the tokens that are in the most answers, and in how many each is."""
    counts = np.zeros(total)
    for answer in answers:
        counts[np.unique(answer)] += 1
    # Tokenizers number their tokens from common to rare, which tells apart those seen once or never.
    ids = np.sort(np.argsort(-counts - size / (np.arange(total) + size / 4))[:size])
    return ids.astype(np.int32), counts[ids]


def start(
    config: Eagle3Config,
    sample: Rows,
    ids: np.ndarray,
    counts: np.ndarray,
    tables: tuple[np.ndarray, np.ndarray],
) -> tuple[Parameters, Basis]:
    """From some recorded rows, and the target's embedding and head rows for `ids`."""
    width = config.hidden_size
    eps = config.rms_norm_eps
    weight = np.float32(np.sqrt(counts + 1) / np.sqrt(counts + 1).mean())[:, None]  # type: ignore[index]
    tokens = _unit(tables[0], eps)
    teacher = tables[1] - (weight * tables[1]).mean(0)
    to_token = _whitening(tokens * weight**0.5)
    to_head = _whitening(teacher * weight**0.5)

    # The first token's states are enormous, and it is never an answer.
    rows = np.flatnonzero(sample.answer & (sample.offset > 0))
    taps = np.split(sample.taps[rows].astype(np.float32), sample.taps.shape[1] // width, axis=1)
    to_taps = np.stack([_whitening(tap) for tap in taps])
    wanted = sample.final[rows].astype(np.float32) @ np.linalg.inv(to_head)
    head = teacher @ to_head * _rms(wanted)
    given, before = (_unit(sample.embedded[r].astype(np.float32), eps) @ to_token for r in (rows, rows - 1))
    state = np.concatenate([tap @ each for tap, each in zip(taps, to_taps, strict=True)], axis=1)
    linear = _regress(np.concatenate([state, given], axis=1), wanted / _rms(wanted))
    naming = (head * weight).T @ (tokens @ to_token)
    parameters = _circuits(config, linear[:, :-width], linear[:, -width:], _regress(state, before), naming)
    return parameters, Basis(to_taps, to_token, head, teacher, ids)


def _circuits(
    config: Eagle3Config,
    from_state: np.ndarray,
    from_token: np.ndarray,
    before: np.ndarray,
    naming: np.ndarray,
) -> Parameters:
    """Wire what would take most of a short run to find.

    `from_state` and `from_token` are the best linear prediction. A token reaches the stream only through
    attention, so most heads attend to their own position. The others are induction heads: they look for the
    given token among earlier states, which `before` maps to their tokens, and vote for what followed it,
    through `naming`.
    """
    rng = np.random.default_rng(0)
    width = config.hidden_size
    size = config.head_size
    copying = config.num_attention_heads // 3
    direct = config.num_attention_heads - copying
    # The numbers of a head that RoPE barely turns.
    slow = np.flatnonzero(np.arange(size) % (size // 2) >= size * 3 // 16)[: width // 4]

    def noise(rows: int) -> np.ndarray:
        return rng.normal(0, width**-0.5, (rows, width))

    def channel(matrix: np.ndarray, heads: int, gain: float, floor: float) -> tuple[np.ndarray, np.ndarray]:
        """Values and outputs that carry the matrix's strongest directions."""
        outputs, strengths, inputs = np.linalg.svd(matrix)
        kept = np.arange(heads * size) % width
        return inputs[kept], outputs[:, kept] * (gain * strengths[kept] + floor)

    outputs, strengths, inputs = np.linalg.svd(from_state, full_matrices=False)
    fc = (outputs * (strengths + 0.25)) @ inputs
    spare = outputs[:, -len(slow) :]
    code = noise(len(slow))
    fc += spare @ (0.7 * code @ before - spare.T @ fc)
    own = np.concatenate([1.2 * noise(direct * size), 0.7 * noise(direct * size)], axis=1)
    seeks, offers = np.zeros((2, size, 2 * width))
    seeks[slow, :width] = 1.3 * code
    offers[slow, width:] = 1.8 * spare.T
    values, outs = zip(channel(from_token, direct, 1, 0.25), channel(naming, copying, 0, 0.15), strict=True)
    parameters = {
        "fc.weight": fc,
        _ATTENTION.format("q"): np.concatenate([own, *[seeks] * copying]),
        _ATTENTION.format("k"): np.concatenate([own, *[offers] * copying]),
        _ATTENTION.format("v"): np.pad(np.concatenate(values), ((0, 0), (0, width))),
        _ATTENTION.format("o"): np.concatenate(outs, axis=1),
        _MLP.format("gate"): noise(config.intermediate_size),
        _MLP.format("up"): noise(config.intermediate_size),
        _MLP.format("down"): np.zeros((width, config.intermediate_size)),
    }
    norms = ("layers.0.hidden_norm.weight", "layers.0.post_attention_layernorm.weight", "norm.weight")
    return {
        name: np.float32(value) for name, value in (parameters | dict.fromkeys(norms, np.ones(width))).items()
    }


def _whitening(x: np.ndarray) -> np.ndarray:
    """A symmetric matrix that evens out the strong directions of these rows, and leaves them unit size."""
    variances, axes = np.linalg.eigh(np.float64(x.T @ x) / len(x))  # type: ignore[call-overload]
    variances = np.maximum(variances, 0)
    gains = (variances + np.median(variances) + 1e-6 * variances.mean()) ** -0.5
    return ((axes * gains / np.sqrt(np.mean(variances * gains**2))) @ axes.T).astype(np.float32)


def _regress(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """The `[out, in]` matrix of a ridge regression."""
    ridge = (0.05 * len(x) + x.shape[1]) * np.eye(x.shape[1], dtype=np.float32)
    return np.linalg.solve(x.T @ x + ridge, x.T @ y).T


def _unit(x: np.ndarray, eps: float) -> np.ndarray:
    return x / np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + eps)


def _rms(x: np.ndarray) -> float:
    return float(np.sqrt(np.mean(x * x)))
