import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import nnx

import tpu_models as tm
from tests.vision import tiny
from tests.vision.processors import INPUTS, qwen_inputs
from tests.vision.tiny import IMAGE, VIDEO, clip, picture
from tpu_models.layers.vision.grids import Run, rotary_positions
from tpu_models.layers.vision.tower import place, segment_attention

forward = jax.jit(lambda model, inputs: model(**inputs))


def batch(name):
    """Rows of unequal length, with images of several sizes."""
    texts = [f"a{IMAGE[name]}bc{IMAGE[name]}d", f"{IMAGE[name]}and?", "text alone"]
    images = [picture(57, 83), picture(20, 20, 1), picture(70, 17, 2)]
    if not name.startswith("qwen"):
        return INPUTS[name](texts, images)
    texts[1] = f"{VIDEO}x{texts[1]}{VIDEO}y"
    return INPUTS[name](texts, images, [clip(7, 24, 32), clip(4, 16, 40)], rates=[0.7, 3])


def assert_close(logits, name, inputs):
    live = inputs["attention_mask"] > 0
    np.testing.assert_allclose(np.asarray(logits)[live], tiny.reference_logits(name, inputs)[live], atol=1e-4)


@pytest.mark.parametrize(
    "name",
    [
        "qwen",
        "llama4",
        "qwen3-moe",
        "smolvlm",
        *(pytest.param(x, marks=pytest.mark.slow) for x in ("qwen3", "qwen3.5")),
    ],
)
def test_logits_equal_transformers_with_every_input_traced(name):
    inputs = batch(name)
    if name == "llama4":
        inputs["aspect_ratios"] = np.ones((3, 2), int)
    assert_close(forward(tm.load(tiny.checkpoint(name)), inputs), name, inputs)


@pytest.mark.slow
def test_known_grids_need_no_mask_and_no_token_types():
    inputs = qwen_inputs([f"{VIDEO}a{IMAGE['qwen']}b"], [picture(64, 64)], [clip(8, 32, 32)], rates=[2])
    needed = ("input_ids", "pixel_values", "image_grid_thw", "pixel_values_videos", "video_grid_thw")
    logits = jax.jit(lambda model: model(**{key: inputs[key] for key in needed}))(
        tm.load(tiny.checkpoint("qwen"))
    )
    assert_close(logits, "qwen", inputs)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen", "llama4", "smolvlm"])
def test_logits_equal_transformers_without_jit(name):
    inputs, model = batch(name), tm.load(tiny.checkpoint(name))
    assert_close(model(**inputs), name, inputs)
    text = INPUTS[name](["no picture"])
    assert_close(model(text["input_ids"]), name, text)


@pytest.mark.slow
def test_given_positions_on_three_axes_are_used():
    inputs = qwen_inputs([f"a{IMAGE['qwen']}b"], [picture(24, 32)])
    inputs["position_ids"] = np.random.default_rng(0).integers(0, 30, (3, *inputs["input_ids"].shape))
    assert_close(forward(tm.load(tiny.checkpoint("qwen")), inputs), "qwen", inputs)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "path", "theirs"),
    [
        ("qwen", ("visual", "blocks", 0, "attn", "qkv"), "model.visual.blocks.0.attn.qkv.weight"),
        ("qwen3", ("visual", "pos_embed"), "model.visual.pos_embed.weight"),
        (
            "smolvlm",
            ("vision_model", "encoder", "layers", 0, "mlp", "fc1"),
            "model.vision_model.encoder.layers.0.mlp.fc1.weight",
        ),
        (
            "llama4",
            ("vision_model", "patch_embedding", "linear"),
            "vision_model.patch_embedding.linear.weight",
        ),
    ],
)
def test_gradients_reach_the_tower(name, path, theirs):
    inputs, reference = INPUTS[name]([f"a{IMAGE[name]}b"], [picture(57, 83)]), tiny.make_reference(name)
    logits = reference(**{key: torch.tensor(value) for key, value in inputs.items()}, use_cache=False).logits
    logits.square().mean().backward()
    gradient = jax.jit(nnx.grad(lambda model: jnp.mean(model(**inputs) ** 2)))(tm.load(tiny.checkpoint(name)))
    for key in path:
        gradient = gradient[key]
    wanted = reference.get_parameter(theirs).grad.numpy()
    np.testing.assert_allclose(gradient["weight"][...], wanted, atol=1e-3 * np.abs(wanted).max())


def test_half_second_grids_at_two_tokens_a_second_count_up_in_time():
    video = np.array([[False, True, True, True, True, False]])
    run = Run(video, np.array([[4, 1, 1]]), np.array([0.5 * 2], np.float32))
    positions = rotary_positions(np.ones_like(video), [run])[0]
    assert (positions[1:5, 0] - 1).tolist() == [0, 1, 2, 3]
    assert positions[5].tolist() == [5, 5, 5]


@pytest.mark.parametrize(("count", "longest"), [(300, 36), (300, 140), (50, 64)])
def test_segment_attention_equals_attention_within_each_segment(count, longest):
    rng = np.random.default_rng(count + longest)
    lengths = np.concatenate([[longest // 3, longest], rng.integers(1, longest + 1, count)])
    segments = np.repeat(np.arange(len(lengths)), lengths)[:count]
    segments[-7:] = -1
    q, k, v = rng.standard_normal((3, count, 2, 8), np.float32)
    seen = torch.tensor(segments[:, None] == segments)
    wanted = torch.nn.functional.scaled_dot_product_attention(
        *(torch.tensor(x).swapaxes(0, 1) for x in (q, k, v)), seen
    )
    wanted = wanted.swapaxes(0, 1).numpy() * (segments >= 0)[:, None, None]
    np.testing.assert_allclose(segment_attention(q, k, v, segments, longest=longest), wanted, atol=1e-5)


def test_attention_memory_is_linear_in_the_patches():
    def scratch(count):
        x, segments = (
            jax.ShapeDtypeStruct((count, 4, 8), np.float32),
            jax.ShapeDtypeStruct((count,), np.int32),
        )
        return (
            segment_attention.lower(x, x, x, segments, longest=count)
            .compile()
            .memory_analysis()
            .temp_size_in_bytes
        )

    assert scratch(16384) < 4.5 * scratch(4096)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: {"image_grid_thw": None}, "`image_grid_thw` must give"),
        (lambda x: {"image_grid_thw": x["image_grid_thw"] * 2}, "`image_grid_thw` must give"),
        (lambda x: {"pixel_values": None}, "`pixel_values` must be floats"),
        (lambda x: {"pixel_values": x["pixel_values"][:, :5]}, r"must be floats \[n, 96\]"),
        (lambda x: {"input_features": x["pixel_values"]}, "takes no `input_features`"),
    ],
)
def test_inputs_that_do_not_fit_are_refused(change, message):
    inputs = qwen_inputs([IMAGE["qwen"]], [picture(16, 16)])
    with pytest.raises(tm.Error, match=message):
        jax.eval_shape(
            lambda model: model(**inputs | change(inputs)),
            tm.load(tiny.checkpoint("qwen"), weights="abstract"),
        )


def test_tokens_that_do_not_match_the_pixels_are_refused_or_under_jit_give_nan():
    arguments = jnp.zeros((1, 3, 2)), jnp.array([[True, False, True]]), jnp.ones((4, 2))
    with pytest.raises(tm.Error, match="2 image tokens, but the pixels make 4 rows"):
        place(*arguments, "image")
    assert np.isnan(jax.jit(place, static_argnums=3)(*arguments, "image")).all()


@pytest.mark.parametrize(
    ("name", "section", "values", "message"),
    [
        ("qwen", "vision_config", {"out_hidden_size": 65}, "out_hidden_size"),
        ("qwen", "vision_config", {"num_heads": 5}, "multiple of 4"),
        ("qwen", "vision_config", {"window_size": 4}, "window_size"),
        (
            "qwen",
            "vision_config",
            {"rope_parameters": {"rope_type": "linear", "factor": 2}},
            "cannot be scaled",
        ),
        ("qwen", "text_config", {"rope_parameters": {"mrope_section": [2, 2, 2]}}, "mrope_section"),
        ("llama4", "vision_config", {"pixel_shuffle_ratio": 0.25}, "pixel_shuffle_ratio"),
        ("llama4", "vision_config", {"vision_feature_layer": -2}, "vision_feature_layer"),
    ],
)
def test_a_config_that_cannot_be_honoured_is_refused(name, section, values, message, tmp_path):
    config = json.loads((tiny.checkpoint(name) / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {section: config[section] | values}))
    with pytest.raises(tm.Error, match=message):
        tm.load(tmp_path, weights="abstract")


@pytest.mark.parametrize(
    ("folder", "total", "vision"),
    [
        ("Qwen--Qwen2.5-VL-3B-Instruct", 3_754_622_976, 668_684_288),
        ("Qwen--Qwen2.5-VL-7B-Instruct", 8_292_166_656, 676_550_144),
        ("meta-llama--Llama-4-Scout-17B-16E-Instruct", 108_641_793_536, 871_932_416),
        ("meta-llama--Llama-4-Maverick-17B-128E-Instruct", 401_583_781_376, 871_932_416),
    ],
)
def test_published_configs_have_the_parameters_that_transformers_counts(published, folder, total, vision):
    model = tm.load(published / folder, weights="abstract")
    assert tm.count_parameters(model) == total
    assert sum(tm.count_parameters(getattr(model, name)) for name in model.towers) == vision


def test_scout_without_its_routed_experts_has_the_size_of_llama_guard_4(published, tmp_path):
    config = json.loads(
        (published / "meta-llama--Llama-4-Scout-17B-16E-Instruct" / "config.json").read_text()
    )
    config["text_config"] |= {"num_local_experts": 0, "moe_layers": [], "interleave_moe_layer_step": 0}
    config["text_config"] |= {"intermediate_size_mlp": 8192, "attention_chunk_size": None}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert tm.count_parameters(tm.load(tmp_path, weights="abstract")) == 12_001_097_216


def test_qwen3_vls_published_config_has_transformers_parameter_count(published):
    import transformers

    folder = published / "Qwen--Qwen3-VL-2B-Instruct"
    with torch.device("meta"):
        theirs = transformers.AutoModelForImageTextToText.from_config(
            transformers.AutoConfig.from_pretrained(folder)
        )
    assert tm.count_parameters(tm.load(folder, weights="abstract")) == theirs.num_parameters()
