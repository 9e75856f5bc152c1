"""The real TPU kernels, lowered: every case that `pytest -m tpu` runs, and a seeded sweep of settings."""

import inspect
import itertools
import random
from functools import partial
from types import SimpleNamespace

import jax
import numpy as np
import pytest
import qwix
from jax import ShapeDtypeStruct as Like

from tests.kernels import test_tpu_attention, test_tpu_matmul
from tests.kernels.tpu_backends import needs_tokamax
from tpu_models import sharding
from tpu_models.cache import KV, CacheSpec, Chunked, Full, Latent, Sliding
from tpu_models.kernels import matmul
from tpu_models.kernels.base import AttentionShape, Packed, Ragged, notice
from tpu_models.kernels.sharded import across
from tpu_models.kernels.tpu.backend import TpuBackend
from tpu_models.kernels.tpu.chips import CHIPS
from tpu_models.planning import traces
from tpu_models.planning.lowering import lower, overflows

pytestmark = [pytest.mark.slow, needs_tokamax]
WITH_KERNELS = [chip for chip in CHIPS.values() if chip.generation >= 5]


def checked(function, *arguments, chip=CHIPS["v6e"], sizes=None):
    """The jaxpr of a function that lowers, and whose kernels fit the chip's memories."""
    jaxpr, _ = lower(function, arguments, chip.abstract_mesh(sizes or {}))
    assert not overflows(traces.kernels(jaxpr), chip)
    return jaxpr


def attention(spec, heads, tokens, sequences, context, size=256, dtypes=("bfloat16",) * 2, **where):
    mesh = where.get("chip", CHIPS["v6e"]).abstract_mesh(where.get("sizes", {}))
    backend = across(TpuBackend(chip=where.get("chip", CHIPS["v6e"])), mesh if mesh.shape else None)
    ranks = sharding.attention_ranks(mesh)
    latent = isinstance(spec.stores, Latent)
    q, k = (Like((ranks * tokens, n, spec.stores.dim), dtypes[0]) for n in (heads, spec.stores.heads))
    shapes = [(ranks * (sequences + 1),), (ranks * sequences,), (ranks * sequences, -(-context // size))]
    batch = Ragged(*(Like(x, "int32") for x in shapes))
    pages = backend.pages(spec, 9, size, dtypes[1])

    def attend(q, k, pages, batch, sinks):
        return backend.attend(q, k, None if latent else k, pages, batch, spec=spec, scale=0.1, sinks_N=sinks)

    return checked(attend, q, k, pages, batch, None if latent else Like((heads,), "float32"), **where)


def cases_for_a_tpu():
    for module in (test_tpu_attention, test_tpu_matmul):
        for name, test in vars(module).items():
            tables = [mark.args for mark in getattr(test, "pytestmark", ()) if mark.name == "parametrize"]
            others = [table for table in tables if table[0] != "real"]
            if name.startswith("test_") and others != tables:
                for number, rows in enumerate(itertools.product(*(rows for _, rows in others))):
                    values = {"real": True}
                    for (names, _), row in zip(others, rows, strict=True):
                        values |= (
                            {names: row} if isinstance(names, str) else dict(zip(names, row, strict=True))
                        )
                    yield pytest.param(module, test, values, id=f"{name}-{number}")


@pytest.mark.parametrize(("module", "test", "values"), list(cases_for_a_tpu()))
def test_a_case_that_needs_a_tpu_lowers(module, test, values, monkeypatch):
    """It runs up to the first call of its jitted function, which is lowered instead."""

    class Lowered(Exception):
        pass

    def jit(function):
        def call(*arguments):
            raise Lowered(traces.kernels(checked(function, *arguments)))

        return call

    monkeypatch.setattr(module, "jax", SimpleNamespace(**vars(jax) | {"jit": jit}))
    monkeypatch.setattr(module, "backend_for", lambda real: TpuBackend())
    fixtures = {"monkeypatch": monkeypatch} if "monkeypatch" in inspect.signature(test).parameters else {}
    with pytest.raises(Lowered) as caught:
        test(**values, **fixtures)
    assert caught.value.args[0] or test is test_tpu_matmul.test_a_quantized_matrix  # Some stay with XLA.


def draw_attention(seed):
    choose = random.Random(seed).choice
    if choose([True, False, False]):
        stores = choose([Latent(576, 512), Latent(288, 256), Latent(40, 32)])
        heads = choose([4, 20, 40, 64, 128])
    else:
        stores = KV(choose([1, 2, 3, 4, 8, 16, 32]), choose([24, 64, 80, 96, 128, 128, 256, 512]))
        heads = stores.heads * choose([1, 2, 3, 4, 7, 8])
    dtype = choose(["bfloat16"] * 4 + ["float32", "float16"])
    return {
        "spec": CacheSpec(stores, choose([Full(), Full(), Sliding(choose([7, 4096])), Chunked(8192)])),
        "heads": heads,
        "tokens": (tokens := choose([4, 16, 100, 2048, 8192])),
        "sequences": min(tokens, choose([1, 7, 256, 1024])),
        "context": choose([128, 5000, 163840, 2**19]),
        "size": choose([8, 16, 48, 64, 1024] + [128, 256, 256, 512] * 3),
        "dtypes": (dtype, choose([dtype] * 5 + ["bfloat16", "fp8"] * 2 + ["int8"])),
        "chip": choose(WITH_KERNELS),
        "sizes": choose(
            [{}, {"model": 3}, {"model": 8}, {"expert": 2, "model": 4}, {"data": 2, "model": 32}]
        ),
    }


def pytest_generate_tests(metafunc):
    if "seed" in metafunc.fixturenames:
        metafunc.parametrize("seed", range(metafunc.config.getoption("--sweep")))


def test_any_attention_lowers_or_falls_back_with_a_notice(seed, caplog):
    notice.cache_clear()
    kernels = traces.kernels(attention(**draw_attention(seed)))
    assert bool(kernels) != ("Attention runs on plain XLA" in caplog.text)


def test_any_weight_lowers_or_falls_back_with_a_notice(seed, caplog):
    notice.cache_clear()
    choose = random.Random(seed).choice
    chip = choose(WITH_KERNELS)
    dtype = choose(["bfloat16", "bfloat16", "float32", "float16"])
    codes = choose([None, "int8", "int4", "uint4", "float8_e4m3fn", "float4_e2m1fn"])
    inputs, outputs = (choose([96, 576, 768, 2880, 7168, 18944, 29568]) for _ in range(2))
    stacked = codes is None or choose([True, False])
    shape = (choose([1, 6, 128]), inputs, outputs) if stacked else (outputs, inputs)
    groups = (shape[0], inputs // choose([n for n in (16, 32, 128, inputs) if inputs % n == 0]), *shape[2:])
    weight = Like(shape, codes or dtype)
    if codes:
        zero_point = Like(groups, codes) if "int" in codes and choose([True, False, False]) else None
        weight = qwix.QArray(weight, Like(groups, "bfloat16"), zero_point)
    held = jax.eval_shape(lambda x: TpuBackend(chip=chip).arrange(x, None, (None,) * len(shape)), weight)
    x = Like((choose([4, 100, 2048, 16384]), inputs), dtype)
    sizes = [Like(shape[:1], "int32"), None]
    product = matmul.grouped_matmul if stacked else matmul.matmul
    kernels = traces.kernels(checked(product, x, held, *sizes[: 2 * stacked], chip=chip))
    native = isinstance(held, Packed) and codes == "int8" and groups[1] == 1 and not stacked
    assert kernels or native or "XLA" in caplog.text


def test_the_largest_tuned_tiles_reach_the_kernel_and_fit():
    chip = CHIPS["v5p"]
    spec = CacheSpec(KV(8, 128), Full())
    shapes = [AttentionShape(spec, 32, 256, "bfloat16", decode) for decode in (True, False)]
    largest = [(repr(x), tuple(max(TpuBackend(chip=chip).tile_choices(x), key=np.prod))) for x in shapes]
    backend = TpuBackend(chip=chip, tuned=tuple(largest))
    q, k = (Like((256, n, 128), "bfloat16") for n in (32, 8))
    batch = Ragged(*(Like(shape, "int32") for shape in [(9,), (8,), (8, 64)]))
    attend = partial(backend.attend, spec=spec, scale=1.0, sinks_N=None)
    names = traces.kernels(
        checked(attend, q, k, k, backend.pages(spec, 9, 256, "bfloat16"), batch, chip=chip)
    )
    for _, (queries, keys, size) in largest:
        assert any(f"-b{size}-q{queries}-k{keys}-" in name for name in names)


@pytest.mark.parametrize("stores", [KV(2, 128), KV(1, 64), Latent(576, 512)], ids=str)
def test_the_softmax_is_in_float32(stores):
    jaxpr = attention(CacheSpec(stores, Full()), 8, 16, 4, 1024)
    steps = [each for each in traces.equations(jaxpr, True) if each.primitive.name in ("exp", "reduce_max")]
    assert steps and {each.outvars[0].aval.dtype.name for each in steps} == {"float32"}


@pytest.mark.parametrize(
    ("size", "reach", "context"),
    [(256, Full(), 131072), (16, Full(), 131072), (256, Sliding(4096), 131072), (256, Full(), 98304 + 1)],
)
def test_the_schedule_holds_the_longest_step(size, reach, context):
    """256 sequences share a whole context. They all decode, or each has 2 tokens and one has the rest."""
    calls = traces.kernel_calls(attention(CacheSpec(KV(1, 128), reach), 8, 2048, 256, context, size))
    for schedule, kernel, counts in zip(
        calls[::2], calls[1::2], ([1] * 256, [2] * 255 + [1538]), strict=True
    ):
        queries, keys = (int(kernel.params["metadata"][f"block.{name}"]) for name in ("bq_sz", "bkv_sz"))
        tiles = sum(
            (min(first + queries, context) - 1) // keys - reach.first(first) // keys + 1
            for count in counts
            for first in range(context - count, context, queries)
        )
        assert tiles < schedule.outvars[1].aval.size // 2, "two words for each tile's queries"
