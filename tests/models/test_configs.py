"""Every spelling of a config means what it means to transformers, and a bad one is refused by name."""

import json
import math
import random
import re
from dataclasses import dataclass

import jax
import numpy as np
import pytest

import tpu_models as tm
from tests.checkpoints.folders import variant
from tests.families import (
    COMMON,
    FAMILIES,
    YARN,
    checkpoint,
    log_softmax,
    make_reference,
    random_tokens,
    reference,
    reference_logits,
)
from tests.quantization.published import FORMATS
from tpu_models import models
from tpu_models.evaluation.scoring import log_probs
from tpu_models.layers import Attention, Block, CausalLM, Chunked, DecoderConfig, Full, GatedMLP, Sliding
from weight_mapping import Rule

forward = jax.jit(lambda model, tokens, **inputs: model(tokens, **inputs))


def build(model_type="llama", **settings):
    config = COMMON | {"model_type": model_type} | settings
    return models.find(config).create(config, "float32")


def reaches(model):
    return [spec.reach for spec in model.cache_specs]


SCALINGS = [
    {"rope_type": "linear", "factor": 4},
    {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0},
    {"rope_type": "llama3", "factor": 16.0, "low_freq_factor": 1.0, "high_freq_factor": 1.0},
    {"rope_type": "yarn", "factor": 4.0},
    {"rope_type": "yarn", "factor": 32.0, "truncate": False, "beta_fast": 16.0},
    {"rope_type": "yarn", "factor": 40.0, "mscale": 0.7, "mscale_all_dim": 1.0},
    {"rope_type": "yarn", "factor": 4.0, "attention_factor": 1.5},
]


@pytest.mark.parametrize("scaling", SCALINGS, ids=str)
def test_rope_in_every_spelling_equals_transformers(scaling):
    import transformers
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    scaling = scaling | (
        {} if scaling["rope_type"] == "linear" else {"original_max_position_embeddings": 4096}
    )
    sizes = {"head_dim": 128, "max_position_embeddings": 131072}
    new = {"rope_parameters": scaling | {"rope_theta": 5e5}}
    oldest = {key.removeprefix("rope_"): value for key, value in scaling.items()}
    expected = ROPE_INIT_FUNCTIONS[scaling["rope_type"]](transformers.LlamaConfig(**sizes, **new))
    for spelling in (
        new,
        {"rope_theta": 5e5, "rope_scaling": scaling},
        {"rope_theta": 500000, "rope_scaling": oldest},
    ):
        rope = build(**sizes, **spelling).config.rope
        np.testing.assert_allclose(rope.frequencies(128), expected[0], rtol=2e-6)
        assert rope.amplitude == pytest.approx(expected[1])


def test_dynamic_rope_equals_transformers_within_and_beyond_the_context(tmp_path):
    rope = {"rope_type": "dynamic", "factor": 3.0, "rope_theta": 100.0}
    theirs = make_reference("llama", {"rope_parameters": rope, "max_position_embeddings": 16})
    theirs.save_pretrained(tmp_path)
    model = tm.load(tmp_path)
    for tokens in (random_tokens(2, 15), random_tokens(2, 40)):
        np.testing.assert_allclose(forward(model, tokens), reference_logits(theirs, tokens), atol=1e-4)
    tokens = random_tokens(1, 15)
    served = log_probs(tm.LLM(model, max_num_seqs=1), tokens[0])
    np.testing.assert_allclose(served, log_softmax(reference_logits(theirs, tokens)[0]), atol=1e-4)
    with pytest.raises(tm.Error, match="context is 16"):  # Cached keys would go stale beyond it.
        tm.LLM(model, max_model_len=17)


@pytest.mark.parametrize("weights", ["checkpoint", "random"])
@pytest.mark.parametrize(
    ("family", "key"),
    [
        ("qwen3-moe", "num_local_experts"),
        ("deepseek", "n_routed_experts"),
        ("gpt-oss", "num_local_experts"),
        ("llama4", "num_local_experts"),
        ("llama", "num_hidden_layers"),
        ("qwen2", "intermediate_size"),
        ("deepseek", "n_shared_experts"),
        ("qwen3", "head_dim"),
    ],
)
def test_two_billion_of_anything_is_refused(family, key, weights, tmp_path):
    with pytest.raises(tm.Error, match=r"over the limit|from 1 to 1024|misshapen|of memory"):
        tm.load(variant(family, tmp_path, **{key: 2 * 10**9}), weights=weights)


@pytest.mark.parametrize("format", [None, "fp8-128x128", "awq"])
def test_random_weights_follow_the_initializer_range(format, tmp_path):
    settings = {"quantization_config": FORMATS[format][0]} if format else {}
    model = tm.load(variant("llama", tmp_path, initializer_range=0.3, **settings), weights="random")
    assert np.std(np.float32(model.embed_tokens.weight[...])) == pytest.approx(0.3, rel=0.05)
    assert np.std(model.layers[0].mlp.up_proj.merged()) == pytest.approx(0.3, rel=0.05)


def test_deepseek_yarn_sharpens_the_softmax():
    yarn = YARN | {"factor": 40, "mscale": 1.0, "mscale_all_dim": 1.0}
    assert build("deepseek_v3", rope_scaling=yarn).layers[0].self_attn.scale * math.sqrt(
        192
    ) == pytest.approx(1.874, abs=1e-3)


def test_qwen_windows_need_their_flag():
    window = {"sliding_window": 8, "max_window_layers": 1}
    assert reaches(build("qwen2", **window)) == [Full(), Full()]
    assert reaches(build("qwen2", **window, use_sliding_window=True)) == [Full(), Sliding(8)]
    listed = ["sliding_attention", "full_attention"]
    assert reaches(build("qwen3", **window, use_sliding_window=True, layer_types=listed)) == [
        Sliding(8),
        Full(),
    ]
    assert reaches(build("qwen3_moe", **window, use_sliding_window=True)) == [Sliding(8)] * 2


def test_llama4_patterns():
    def llama4(**settings):
        return build("llama4", text_config=COMMON | {"num_hidden_layers": 4} | settings)

    assert reaches(llama4(no_rope_layers=[])) == [Chunked(8192)] * 3 + [Full()]
    assert reaches(llama4(attention_chunk_size=None)) == [Full()] * 4
    assert all(layer.self_attn.uses_rope for layer in llama4(no_rope_layers=[1] * 4).layers)
    dense = llama4(num_local_experts=0, moe_layers=[], interleave_moe_layer_step=0)
    assert {type(layer.feed_forward) for layer in dense.layers} == {GatedMLP}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model_type": "mamba"}, "Unknown architecture.*mamba.*LlamaForCausalLM.*register"),
        ({"rope_scaling": {"type": "spiral", "factor": 2}}, "'spiral' is not supported"),
        ({"rope_scaling": {"type": "linear"}}, "`factor`"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"hidden_act": "swoosh"}, "swoosh.*hidden_act"),
        ({"is_causal": False}, "is_causal"),
        ({"hidden_size": None}, "hidden_size"),
        ({"hidden_size": "64"}, "hidden_size"),
        ({"num_hidden_layers": 10**9}, "from 1 to 1024"),
        ({"num_key_value_heads": 3}, "must divide"),
        ({"model_type": "qwen2", "layer_types": ["linear_attention"] * 2}, "linear_attention"),
        ({"model_type": "deepseek_v3", "scoring_func": "softmax"}, "scoring_func"),
        ({"model_type": "gpt_oss", "num_local_experts": 2}, "num_experts_per_tok"),
    ],
    ids=str,
)
def test_a_bad_config_is_refused_by_name(settings, message):
    with pytest.raises(tm.Error, match=message):
        build(**settings)


@pytest.mark.parametrize("name", FAMILIES)
def test_no_value_in_a_config_gives_a_traceback(name):
    model_type, settings = FAMILIES[name]
    rng, outcomes = random.Random(name), set()
    keys = [*COMMON, *settings, "rope_theta", "rope_scaling", "layer_types", "text_config", "architectures"]
    for _ in range(60):
        value = rng.choice(
            [None, -1, 0, 1, 3, 1.5, 1e300, math.nan, "x", True, [], [None], [[1]], {}, {"type": []}]
        )
        try:
            outcomes.add(type(build(model_type, **settings | {rng.choice(keys): value})))
        except tm.Error:
            outcomes.add(tm.Error)
    assert {CausalLM if issubclass(kind, CausalLM) else kind for kind in outcomes} == {CausalLM, tm.Error}


def test_every_published_config_builds_with_the_published_count(published):
    row = r"^\| (\S+) \| \w+ \|[^|]*\| ([\d,]+) \| ([\d,]*) ?\|"
    counts = re.findall(row, (published / "SOURCES.md").read_text(), re.MULTILINE)
    assert len(counts) > 25
    for name, total, _ in counts:
        config = json.loads((published / name / "config.json").read_text())
        assert tm.count_parameters(models.find(config).create(config, "bfloat16")) == int(
            total.replace(",", "")
        ), name


def test_router_biases_stay_float32_in_a_bfloat16_model(tmp_path):
    settings = {"n_routed_experts": 2, "n_group": 1, "topk_group": 1, "num_experts_per_tok": 1}
    theirs = make_reference("deepseek_v3", FAMILIES["deepseek"][1] | settings)
    moe = theirs.model.layers[1].mlp
    moe.gate.weight.data[:] = 0
    moe.gate.e_score_correction_bias[0], moe.gate.e_score_correction_bias[1] = 8.00, 8.01
    moe.experts.down_proj.data[0] = math.nan
    theirs.save_pretrained(tmp_path)
    assert np.isfinite(forward(tm.load(tmp_path, dtype="bfloat16"), random_tokens(1, 4))).all()


@pytest.mark.parametrize("name", ["qwen2", "llama4"])
def test_packed_sequences_do_not_see_each_other(name):
    tokens, segments = random_tokens(1, 37), np.array([[0] * 13 + [1] * 24])
    expected = np.concatenate(
        [reference_logits(reference(name), part) for part in np.split(tokens, [13], 1)], 1
    )
    np.testing.assert_allclose(
        forward(tm.load(checkpoint(name)), tokens, segment_ids=segments), expected, atol=1e-4
    )


def test_a_long_sequence_goes_through_attention_in_tiles():
    tokens = random_tokens(1, 700)
    expected = reference_logits(reference("gpt-oss"), tokens)
    np.testing.assert_allclose(forward(tm.load(checkpoint("gpt-oss")), tokens), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("tokens", "message"), [([1, 2], "batch, length"), ([[0.5]], "integers"), ([[131]], "131 is outside")]
)
def test_bad_tokens_are_refused(tokens, message):
    with pytest.raises(tm.Error, match=message):
        tm.load(checkpoint("llama"))(tokens)


def test_a_user_registers_an_architecture(tmp_path, monkeypatch):
    """Mistral, in a zoo that lacks it."""
    monkeypatch.setattr(models, "_KNOWN", [known for known in models._KNOWN if "mistral" not in known.names])

    @dataclass(frozen=True, kw_only=True)
    class MistralConfig(DecoderConfig):
        sliding_window: int = 4096

    def build_mistral(config, init):
        reach = Sliding(config.sliding_window)
        blocks = [
            Block(config, init, Attention(config, init, reach=reach), GatedMLP(config, init))
            for _ in range(config.num_hidden_layers)
        ]
        return CausalLM(config, init, blocks)

    rules = [
        Rule("{name:embed_tokens|norm|lm_head}.weight"),
        Rule("{L}.{name:input|post_attention}_layernorm.weight"),
        Rule("{L}.self_attn.{p:q|k|v|o}_proj.weight"),
        Rule("{L}.mlp.{p:gate|up|down}_proj.weight"),
    ]
    theirs, tokens = make_reference("mistral", {"sliding_window": 5}), random_tokens(1, 12)
    theirs.save_pretrained(tmp_path)
    with pytest.raises(tm.Error, match="MistralForCausalLM"):
        tm.load(tmp_path)
    tm.register(tm.Architecture(("MistralForCausalLM",), MistralConfig, build_mistral, rules))
    expected = reference_logits(theirs, tokens)
    np.testing.assert_allclose(forward(tm.load(tmp_path), tokens), expected, atol=1e-4)
    (result,) = tm.LLM(tmp_path).generate(tokens[0], tm.SamplingParams(temperature=0, max_tokens=1))
    assert result.outputs[0].token_ids == [expected[0, -1].argmax()]
