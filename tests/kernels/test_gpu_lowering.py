"""Triton takes less than the interpreter does. Lowering for a card finds most of that, and needs none."""

from functools import partial

import jax
import pytest
from jax import ShapeDtypeStruct as Like
from jax.sharding import AbstractDevice, AbstractMesh, use_abstract_mesh

from quantization.tensor import FP4, INT4
from tests.kernels.test_gpu_attention import REAL, SMALL
from tpu_models.kernels.base import AttentionShape, Ragged
from tpu_models.kernels.gpu import GpuBackend
from tpu_models.kernels.gpu.attention import paged_attention, tile_choices
from tpu_models.kernels.gpu.matmul import matmuls
from tpu_models.kernels.gpu.matrix import Matrix

pytestmark = pytest.mark.filterwarnings("ignore:The Pallas Triton backend is deprecated")


def launches(function, *arguments):
    with use_abstract_mesh(AbstractMesh((), (), abstract_device=AbstractDevice("NVIDIA H100", None, "gpu"))):
        text = jax.jit(function).trace(*arguments).lower(lowering_platforms=("cuda",)).as_text()
    return sum("custom_call @" in line and "triton" in line for line in text.splitlines())


@pytest.mark.parametrize(
    ("case", "tokens", "count"), [("odd-sizes", 4, 2), ("gpt-oss", 512, 1), ("deepseek-fp8", 4, 2)]
)
def test_attention_lowers(case, tokens, count):
    spec, heads, page_size, dtype, page_dtype, _ = (SMALL | REAL)[case]
    q, pages = (
        Like((tokens, heads, spec.stores.dim), dtype),
        GpuBackend().pages(spec, 9, page_size, page_dtype),
    )
    batch = Ragged(*(Like(shape, "int32") for shape in [(5,), (4,), (4, 100)]))

    def attend(q, pages, batch, sinks):
        tiles = tile_choices(AttentionShape(spec, heads, page_size, page_dtype, decode=tokens <= 4))[0]
        how = {"spec": spec, "scale": 1.0, "tiles": tiles, "interpret": False}
        return paged_attention(q, pages, batch, sinks_N=sinks, **how)

    assert launches(attend, q, pages, batch, Like((heads,), "float32")) == count


@pytest.mark.parametrize(("rows", "experts"), [(4, ()), (600, (5,))])
def test_weights_of_several_formats_lower_to_one_launch(rows, experts):
    codes, scale = Like((*experts, 70, 1440), "uint8"), Like((*experts, 70, 90), "bfloat16")
    floats = Like((*experts, 2880, 2880), "bfloat16")
    weights = [Matrix(floats), Matrix(codes, scale, None, FP4), Matrix(codes, scale, scale, INT4)]
    sizes = Like(experts, "int32") if experts else None
    assert launches(partial(matmuls, interpret=False), Like((rows, 2880), "bfloat16"), weights, sizes) == 1
