import jax
import ml_dtypes
import numpy as np
import pytest

from quantization import formats, ops
from quantization.tensor import Activations, Stored
from tests.quantization.published import FORMATS, compressed_config, fp8_config, gptq_config, modelopt_config
from weight_mapping.arrays import materialize
from weight_mapping.errors import CheckpointError, ConfigError
from weight_mapping.tensor import InMemory, whole

NAME = "model.layers.0.mlp.up_proj.weight"


def find(settings):
    return formats.find({"quantization_config": settings})


def decode(settings, stored):
    return find(settings).decode({name: InMemory(array) for name, array in stored.items()})


def example(kind, shape=(192, 576)):
    settings, write = FORMATS[kind]
    name = "model.layers.0.mlp.experts.down_proj" if kind == "mxfp4" else NAME
    stored, values = write(np.random.default_rng(0), name, (3, 64, 64) if kind == "mxfp4" else shape)
    return settings, name, stored, values


def values_of(weight):
    values = np.array(ops.dequantize(jax.tree.map(np.ascontiguousarray, weight.read(whole(weight.shape)))))
    if weight.order is not None:
        values[:, materialize(weight.order)[0]] = values.copy()
    return values


def random_index(rng, shape):
    starts = [int(rng.integers(size)) for size in shape]
    return tuple(slice(a, int(rng.integers(a, size)) + 1) for a, size in zip(starts, shape, strict=True))


@pytest.mark.parametrize("kind", FORMATS)
def test_decodes_to_the_values_that_the_format_defines(kind):
    settings, name, stored, expected = example(kind)
    tensors, _ = decode(settings, stored | {"norm.weight": np.ones(4, "f4")})
    assert set(tensors) == {name, "norm.weight"}
    np.testing.assert_array_equal(values_of(tensors[name]), expected)


@pytest.mark.parametrize("kind", FORMATS)
def test_any_slice_encodes_back_bit_for_bit(kind):
    settings, name, stored, _ = example(kind)
    tensors, extras = decode(settings, stored)
    # As after a conversion: only the parts survive, with no link to the source.
    parts = {key: InMemory(materialize(part)) for key, part in tensors[name].parts.items()}
    encoded = find(settings).encode({name: Stored(**parts)}, extras)
    assert set(encoded | extras) == set(stored)
    rng = np.random.default_rng(1)
    for key, tensor in (extras | encoded).items():
        if key.endswith("_shape"):
            assert materialize(tensor).tolist() == stored[key].tolist()
            continue
        assert (tensor.shape, tensor.dtype) == (stored[key].shape, stored[key].dtype)
        for index in [whole(tensor.shape), *(random_index(rng, tensor.shape) for _ in range(8))]:
            assert tensor.read(index).tobytes() == stored[key][index].tobytes()


@pytest.mark.parametrize("kind", FORMATS)
def test_any_slice_of_a_part_equals_that_slice_of_the_whole(kind):
    settings, name, stored, _ = example(kind)
    rng = np.random.default_rng(2)
    for part in decode(settings, stored)[0][name].parts.values():
        full = materialize(part)
        for index in (random_index(rng, part.shape) for _ in range(10)):
            assert part.read(index).shape == full[index].shape
            assert part.read(index).tobytes() == full[index].tobytes()


@pytest.mark.parametrize("rows", [192, 576])
def test_row_r_of_block_fp8_uses_scale_r_over_128(rows):
    scale = np.arange(1, -(-rows // 128) + 1, dtype="f4")[:, None]
    stored = {NAME: np.ones((rows, 128), ml_dtypes.float8_e4m3fn), NAME + "_scale_inv": scale}
    values = values_of(decode(fp8_config([128, 128]), stored)[0][NAME])
    assert values[:, 0].tolist() == [row // 128 + 1 for row in range(rows)]


def test_awq_zero_points_do_not_wrap():
    word = lambda value: np.array([[value]], np.uint32).view(np.int32)  # noqa: E731
    stored = {
        "m.qweight": word(0x0000FFFF).repeat(32, 0),  # The even columns are 15 and the odd ones 0.
        "m.qzeros": word(0xFFFF0000),
        "m.scales": np.ones((1, 8), "f2"),
    }
    assert values_of(decode(FORMATS["awq"][0], stored)[0]["m.weight"])[:, 0].tolist() == [15, -15] * 4


def test_symmetric_gptq_stores_seven_and_means_eight():
    stored = {
        "m.qweight": np.full((4, 8), 0x76543210, np.int32),
        "m.qzeros": np.full((1, 1), 0x77777777, np.int32),
        "m.scales": np.ones((1, 8), "f2"),
    }
    assert values_of(decode(gptq_config(4, 32), stored)[0]["m.weight"])[0, :8].tolist() == list(range(-8, 0))


@pytest.mark.parametrize(("bits", "word"), [(4, 0x777776F7), (8, 0x7F7EFF7F)])
def test_the_first_gptq_version_borrows_across_zero_points(bits, word):
    """The word is that of the zero points `[middle, 0, middle, ...]`, less a 1 in every field."""
    count, middle = 32 // bits, 2 ** (bits - 1)
    stored = {
        "m.qweight": np.zeros((32 // count, count), np.int32),
        "m.qzeros": np.array([[word]], np.int32),
        "m.scales": np.ones((1, count), "f2"),
    }
    values = values_of(decode(gptq_config(bits, 32), stored)[0]["m.weight"])
    assert (-values[:, 0]).tolist() == [middle, 0, *[middle] * (count - 2)]


def test_mxfp4_agrees_with_transformers():
    import torch
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    settings, name, stored, _ = example("mxfp4")
    blocks, scales = (torch.from_numpy(stored[name + suffix]) for suffix in ("_blocks", "_scales"))
    expected = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).numpy()
    np.testing.assert_array_equal(values_of(decode(settings, stored)[0][name]), expected)


def test_nvfp4_has_the_first_input_in_the_low_half_of_a_byte():
    stored = {
        NAME: np.array([[0x21, 0xF7] * 4], "u1"),
        NAME + "_scale": np.array([[4]], ml_dtypes.float8_e4m3fn),
        NAME + "_scale_2": np.array(0.5, "f4"),
    }
    assert values_of(decode(modelopt_config("NVFP4"), stored)[0][NAME])[0, :4].tolist() == [1, 2, 12, -12]
    for number in (0, np.nan, [1, 2]):
        with pytest.raises(CheckpointError, match="weight_scale_2"):
            wrong = stored | {NAME + "_scale_2": np.array(number, "f4")}
            values_of(decode(modelopt_config("NVFP4"), wrong)[0][NAME])


def test_modelopt_names_modules_with_wildcards_or_one_by_one():
    form = find(modelopt_config("NVFP4", exclude_modules=["model.layers.1.self_attn*", "mlp.gate"]))
    modules = ["1.self_attn.q_proj", "10.self_attn.q_proj", "0.mlp.gate", "0.mlp.gate_proj"]
    assert [bool(form.layout(f"model.layers.{x}.weight")) for x in modules] == [False, True, False, True]
    layers = {"layers.0.experts": {"quant_algo": "NVFP4"}, "layers.0.q_proj": {"quant_algo": "FP8"}}
    form = find(modelopt_config("MIXED_PRECISION", quantized_layers=layers))
    assert form.layout("model.layers.0.experts.3.up_proj.weight").codes == ml_dtypes.float4_e2m1fn
    assert form.layout("model.layers.0.q_proj.weight").codes == ml_dtypes.float8_e4m3fn
    assert form.layout("model.layers.1.q_proj.weight") is None


def test_every_mxfp4_exponent_survives():
    stored = {
        "w_blocks": np.zeros((1, 255, 1, 16), "u1"),
        "w_scales": np.arange(255, dtype="u1")[None, :, None],
    }
    tensors, _ = decode(FORMATS["mxfp4"][0], stored)
    assert materialize(tensors["w"].scale).astype("f8").ravel().tolist() == [2.0**e for e in range(-127, 128)]
    encoded = find(FORMATS["mxfp4"][0]).encode(tensors)
    np.testing.assert_array_equal(materialize(encoded["w_scales"]), stored["w_scales"])


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"quant_method": "bitsandbytes"}, "bitsandbytes"),
        ({"load_in_4bit": True}, "bitsandbytes"),
        ({"quant_method": "hqq"}, "hqq"),
        ({"bits": 4, "group_size": 64}, "mlx"),
        ("fp8", "must be an object"),
        (gptq_config(3, -1), "gptq with bits=3"),
        (gptq_config(4, 0), "group_size"),
        (gptq_config(4, 128, checkpoint_format="marlin"), "marlin"),
        (gptq_config(4, 128, dynamic={"+:.*": {"bits": 8}}), "dynamic"),
        ({"quant_method": "awq", "version": "gemv"}, "gemv"),
        (fp8_config([128]), "weight_block_size"),
        (fp8_config([128, 128]) | {"fmt": "e5m2"}, "e5m2"),
        (compressed_config("mxfp4-pack", "float", 4, "group"), "mxfp4-pack-quantized"),
        (compressed_config("nvfp4-pack", "float", 4, "tensor_group", group_size=32), "group_size=32"),
        (modelopt_config("W4A8_AWQ"), "w4a8_awq"),
        (modelopt_config(None), "needs a quant_algo"),
        (modelopt_config("MIXED_PRECISION", quantized_layers={"a": {"quant_algo": "MXFP8"}}), "mxfp8"),
        (compressed_config("pack", "int", 2, "channel"), "num_bits=2"),
        (compressed_config("int", "int", 8, "channel") | {"transform_config": {"u": {}}}, "transform_config"),
        (
            compressed_config("int", "int", 8, "channel") | {"sparsity_config": {"format": "sparse-24"}},
            "sparse",
        ),
        (compressed_config("int", "int", 8, "channel") | {"ignore": ["re:("]}, "bad pattern"),
    ],
)
def test_other_formats_are_refused_by_name(settings, named):
    with pytest.raises(ConfigError, match=named):
        find(settings)


def test_a_float_config_has_no_format():
    assert formats.find({}) is None
    assert formats.find({"quantization_config": None}) is None


@pytest.mark.parametrize(
    ("kind", "change", "message"),
    [
        ("fp8-128x128", lambda s: s.pop(NAME + "_scale_inv"), "scales are missing"),
        (
            "fp8-128x128",
            lambda s: s.update({NAME + "_scale_inv": np.ones((1, 5), "f4")}),
            r"call for \[2, 5\]",
        ),
        ("fp8-128x128", lambda s: s.update({NAME: s[NAME].astype("f4")}), "needs float8_e4m3fn"),
        ("awq", lambda s: s.pop(NAME.replace("weight", "qzeros")), "qzeros is missing"),
        ("awq", lambda s: s.update({NAME: np.ones((192, 576), "f4")}), "stored twice"),
        ("gptq-4-act-order", lambda s: s.pop(NAME.replace("weight", "g_idx")), "g_idx is missing"),
        ("gptq-4-act-order", lambda s: s[NAME.replace("weight", "g_idx")].fill(0), "in groups of 16"),
        ("gptq-4", lambda s: s[NAME.replace("weight", "g_idx")][::-1].sort(), "no act-order"),
    ],
)
def test_tensors_that_contradict_the_config_are_refused(kind, change, message):
    settings, name, stored, _ = example(kind)
    change(stored)
    with pytest.raises(CheckpointError, match=message):
        values_of(decode(settings, stored)[0][name])


def test_exempt_modules_match_whole_components():
    exempt = {"modules_to_not_convert": ["mlp.gate", "model.layers.*.self_attn"]}
    format = find(fp8_config([128, 128]) | exempt)
    assert format.layout("model.layers.0.mlp.gate_proj.weight")
    for name in [
        "model.layers.0.mlp.gate.weight",
        "model.layers.11.self_attn.q_proj.weight",
        "lm_head.weight",
    ]:
        assert format.layout(name) is None


def test_a_group_that_names_a_module_comes_first():
    settings = compressed_config("int", "int", 8, "channel", inputs=True)
    four = compressed_config("pack", "int", 4, "group", group_size=32)["config_groups"]["group_0"]
    settings["config_groups"]["group_1"] = four | {"targets": ["re:.*up_proj"], "format": "pack-quantized"}
    format = find(settings)
    assert format.layout(NAME).codes == ml_dtypes.int4
    assert format.layout("model.layers.0.mlp.down_proj.weight").codes == np.int8
    assert format.layout("lm_head.weight") is None
    assert format.activations == Activations("int8")
