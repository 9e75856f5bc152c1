"""Random tensors in each published format, with the values that they stand for.

Written from the formats' descriptions, one element at a time, and sharing no code with the product.
Each writer takes a float weight's name and shape, and returns the stored tensors and that weight.
"""

from functools import partial

import ml_dtypes
import numpy as np

BF16, FP8 = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn
E8M0 = ml_dtypes.float8_e8m0fnu
E2M1 = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0]


def words(fields, bits, lanes=None):
    """Pack the rows of unsigned fields into int32, least significant first."""
    count = 32 // bits
    result = np.zeros((len(fields), -(-fields.shape[1] // count)), np.int64)
    for column in range(fields.shape[1]):
        slot = lanes.index(column % count) if lanes else column % count
        result[:, column // count] |= fields[:, column].astype(np.int64) << bits * slot
    return result.astype(np.uint32).view(np.int32)


def scales(rng, shape, inputs, spread, dtype):
    """Scales that give a matrix of codes with this spread a gain near one."""
    return (rng.uniform(0.4, 1.2, shape) / (spread * inputs**0.5)).astype(dtype)


def by_block(codes, scale, rows, columns):
    result = np.empty(codes.shape, np.float32)
    for r, c in np.ndindex(scale.shape):
        block = np.s_[r * rows : (r + 1) * rows, c * columns : (c + 1) * columns]
        result[block] = codes[block].astype(np.float32) * np.float32(scale[r, c])
    return result


def by_group(q, zero, scale, groups):
    """`[out, in]` from codes `[out, in]`, and zeros and scales `[out, groups]`."""
    columns = [(q[:, i] - zero[:, g]).astype("f4") * scale[:, g].astype("f4") for i, g in enumerate(groups)]
    return np.stack(columns, 1)


def plain(rng, name, shape, *, block, codes=FP8, dtype=BF16, suffix="_scale", scalar=None):
    rows, columns = block[0] or shape[0], block[1] or shape[1]
    q = rng.integers(-128, 128, shape) if codes == np.int8 else rng.normal(0, 74, shape).clip(-448, 448)
    q = q.astype(codes)
    scale = scales(rng, (-(-shape[0] // rows), -(-shape[1] // columns)), shape[1], 74, dtype)
    stored = {name: q, name + suffix: scale}
    if scalar is not None:
        stored[name + suffix] = scale.reshape(scalar)
        stored[name.replace(".weight", ".input_scale")] = np.full(scalar, 0.5, dtype)
    return stored, by_block(q, scale, rows, columns)


def static_fp8(rng, name, shape):
    """As transformers' own layer holds it without blocks."""
    stored, values = plain(rng, name, shape, block=(None, None), dtype=np.float32, suffix="_scale_inv")
    stored[name + "_scale_inv"] = stored[name + "_scale_inv"].reshape(())
    return stored | {name.replace(".weight", ".activation_scale"): np.array(0.5, np.float32)}, values


def power_fp8(rng, name, shape, *, dtype):
    """Each scale is one byte, which stands for two to the power of that byte less 127."""
    q = rng.normal(0, 74, shape).clip(-448, 448).astype(FP8)
    exponents = rng.integers(116, 119, (-(-shape[0] // 32), -(-shape[1] // 32)), np.uint8)
    values = by_block(q, 2.0 ** (exponents.astype(int) - 127), 32, 32)
    return {name: q, name + "_scale_inv": exponents.view(dtype)}, values


def mxfp4(rng, name, shape):
    experts, inputs, outputs = shape
    blocks = rng.integers(0, 256, (experts, outputs, inputs // 32, 16), np.uint8)
    exponents = rng.integers(120, 124, blocks.shape[:-1], np.uint8)
    table = np.array(E2M1 + [-value for value in E2M1])
    result = np.empty(shape, np.float32)
    for i in range(inputs):
        byte = blocks[:, :, i // 32, i % 32 // 2]
        power = 2.0 ** (exponents[:, :, i // 32].astype(int) - 127)
        result[:, i] = table[byte >> 4 if i % 2 else byte & 15] * power
    return {name + "_blocks": blocks, name + "_scales": exponents}, result


def nvfp4(rng, name, shape, *, codes, outer, dtype=FP8):
    """ModelOpt's `_scale_2` multiplies, and compressed-tensors' `_global_scale` divides."""
    pairs = rng.integers(0, 256, (shape[0], shape[1] // 2), np.uint8)
    scale = (448 * rng.uniform(0, 1, (shape[0], shape[1] // 16)) ** 2).astype(FP8)
    scale[0, 0] = 2.0**-9
    number = scales(rng, (), shape[1], 600, np.float32)
    if outer == "_global_scale":
        number = (1 / number).reshape(1)
    table = np.array(E2M1 + [-value for value in E2M1], np.float32)
    result = np.empty(shape, np.float32)
    for i in range(shape[1]):
        byte = pairs[:, i // 2]
        group = scale[:, i // 16].astype(np.float32)
        group = group / number if outer == "_global_scale" else group * number
        result[:, i] = table[byte >> 4 if i % 2 else byte & 15] * group
    unused = name.replace(".weight", ".input" + outer.removesuffix("_2"))
    stored = {name + codes: pairs, name + "_scale": scale.view(dtype), name + outer: np.asarray(number)}
    return stored | {unused: np.ones_like(number)}, result


def integers(rng, shape, bits, group, shuffle):
    """Unsigned codes, zeros that include both extremes, scales, and each input's group."""
    outputs, inputs = shape
    groups = np.arange(inputs, dtype=np.int32) // (inputs if group == -1 else group)
    q = rng.integers(0, 2**bits, shape)
    zero = rng.integers(0, 2**bits, (outputs, groups[-1] + 1))
    zero[0, 0], zero[1, 0] = 0, 2**bits - 1
    scale = scales(rng, zero.shape, inputs, 2**bits / 2.4, np.float16)
    return q, zero, scale, rng.permutation(groups) if shuffle else groups


def awq(rng, name, shape, *, group):
    q, zero, scale, groups = integers(rng, shape, 4, group, False)
    lanes = [0, 2, 4, 6, 1, 3, 5, 7]
    stored = {"qweight": words(q.T, 4, lanes), "qzeros": words(zero.T, 4, lanes), "scales": scale.T}
    return {name.removesuffix("weight") + k: v for k, v in stored.items()}, by_group(q, zero, scale, groups)


def gptq(rng, name, shape, *, bits, group, shuffle=False, minus=1):
    q, zero, scale, groups = integers(rng, shape, bits, group, shuffle)
    ones = {4: 0x11111111, 8: 0x01010101}[bits]
    zeros = (words(zero.T, bits).astype(np.int64) - minus * ones).astype(np.int32)
    stored = {"qweight": words(q, bits).T, "qzeros": zeros, "scales": scale.T, "g_idx": groups}
    return {name.removesuffix("weight") + k: v for k, v in stored.items()}, by_group(q, zero, scale, groups)


def pack_quantized(rng, name, shape, *, bits, group, symmetric=True, shuffle=False):
    q, zero, scale, groups = integers(rng, shape, bits, group, shuffle)
    stored = {"_packed": words(q, bits), "_scale": scale, "_shape": np.array(shape, np.int32)}
    if symmetric:
        zero[:] = 2 ** (bits - 1)
    else:
        stored["_zero_point"] = words(zero.T, bits).T
    if shuffle:
        stored["_g_idx"] = groups
    return {name + k: v for k, v in stored.items()}, by_group(q, zero, scale, groups)


def fp8_config(block):
    return {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": block}


def gptq_config(bits, group, **more):
    return {"quant_method": "gptq", "bits": bits, "group_size": group, "sym": False, **more}


def compressed_config(storage, kind, bits, strategy, inputs=False, **more):
    weights = {"type": kind, "num_bits": bits, "strategy": strategy, "symmetric": True, **more}
    per_token = {"type": kind, "num_bits": 8, "strategy": "token", "dynamic": True, "symmetric": True}
    group = {"targets": ["Linear"], "weights": weights, "input_activations": per_token if inputs else None}
    return {
        "quant_method": "compressed-tensors",
        "format": storage + "-quantized",
        "config_groups": {"group_0": group},
        "ignore": ["re:.*lm_head"],
    }


def modelopt_config(algorithm, **more):
    return {"quant_method": "modelopt", "quant_algo": algorithm, "ignore": ["lm_head"], **more}


modelopt_nvfp4 = partial(nvfp4, codes="", outer="_scale_2")
inverse = partial(plain, suffix="_scale_inv")

FORMATS = {
    "fp8-128x128": (fp8_config([128, 128]), partial(inverse, block=(128, 128), dtype=np.float32)),
    "fp8-24x32-bf16": (fp8_config([24, 32]), partial(inverse, block=(24, 32))),
    "fp8-1x512": (fp8_config([1, 512]), partial(inverse, block=(1, 512), dtype=np.float32)),
    "fp8-tensor": (fp8_config(None), partial(plain, block=(None, None), dtype=np.float32, scalar=())),
    "fp8-transformers-static": (fp8_config(None) | {"activation_scheme": "static"}, static_fp8),
    "fp8-ue8m0": (fp8_config([32, 32]) | {"scale_fmt": "ue8m0"}, partial(power_fp8, dtype=E8M0)),
    "fp8-ue8m0-bytes": (fp8_config([32, 32]) | {"scale_fmt": "ue8m0"}, partial(power_fp8, dtype=np.uint8)),
    "mxfp4": ({"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn"]}, mxfp4),
    "modelopt-nvfp4": (modelopt_config("NVFP4"), modelopt_nvfp4),
    "modelopt-nvfp4-bytes": (modelopt_config("NVFP4"), partial(modelopt_nvfp4, dtype=np.uint8)),
    "modelopt-fp8": (modelopt_config("FP8"), partial(plain, block=(None, None), dtype=np.float32, scalar=())),
    "compressed-nvfp4": (
        compressed_config("nvfp4-pack", "float", 4, "tensor_group", group_size=16),
        partial(nvfp4, codes="_packed", outer="_global_scale"),
    ),
    "awq": (
        {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "GEMM", "zero_point": True},
        partial(awq, group=32),
    ),
    "gptq-4": (gptq_config(4, 32), partial(gptq, bits=4, group=32)),
    "gptq-4-channel": (gptq_config(4, -1, desc_act=True), partial(gptq, bits=4, group=-1)),
    "gptq-4-act-order": (gptq_config(4, 16, desc_act=True), partial(gptq, bits=4, group=16, shuffle=True)),
    "gptq-8-act-order": (gptq_config(8, 32, desc_act=True), partial(gptq, bits=8, group=32, shuffle=True)),
    "gptq-v2": (gptq_config(4, 128, checkpoint_format="gptq_v2"), partial(gptq, bits=4, group=128, minus=0)),
    "compressed-fp8-channel": (
        compressed_config("float", "float", 8, "channel", inputs=True),
        partial(plain, block=(1, None)),
    ),
    "compressed-fp8-tensor": (
        compressed_config("naive", "float", 8, "tensor"),
        partial(plain, block=(None, None), scalar=(1,)),
    ),
    "compressed-fp8-block": (
        compressed_config("float", "float", 8, "block", block_structure=[128, 128]),
        partial(plain, block=(128, 128)),
    ),
    "compressed-w8a8": (
        compressed_config("int", "int", 8, "channel", inputs=True),
        partial(plain, block=(1, None), codes=np.int8),
    ),
    "compressed-w4a16": (
        compressed_config("pack", "int", 4, "group", group_size=32),
        partial(pack_quantized, bits=4, group=32),
    ),
    "compressed-w4a16-asymmetric-act-order": (
        compressed_config("pack", "int", 4, "group", group_size=16, symmetric=False, actorder="group"),
        partial(pack_quantized, bits=4, group=16, symmetric=False, shuffle=True),
    ),
    "compressed-w8a16": (
        compressed_config("pack", "int", 8, "channel"),
        partial(pack_quantized, bits=8, group=-1),
    ),
}
