"""What sets a family apart beyond its entry in the parity suite: spellings, dialects and traps."""

import copy
import json

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import tpu_models as tm
from tests import families
from tests.checkpoints.folders import bits_of, differences, variant
from tests.families import COMMON, FAMILIES, checkpoint, log_softmax, random_tokens, reference_logits
from tests.quantization.checkpoints import publish
from tpu_models import models
from tpu_models.engine.scheduling.pages import Layout
from tpu_models.evaluation.verify import compare
from tpu_models.layers import Attention, Block, CausalLM, DecoderConfig, GatedMLP, Init, Sliding

TOKENS = random_tokens(1, 24)
forward = jax.jit(lambda model, tokens: model(tokens))


def create(config):
    return models.find(config).create(config, "float32")


def assert_logits(folder, reference, tokens=TOKENS):
    found = forward(tm.load(folder, dtype="float32"), tokens)
    np.testing.assert_allclose(found, reference_logits(reference, tokens), atol=1e-4, rtol=0)


def rewritten(name, folder, tensors):
    """The family's checkpoint, with `tensors(stored)` in place of its own."""
    (folder / "config.json").write_bytes((checkpoint(name) / "config.json").read_bytes())
    changed = tensors(load_file(checkpoint(name) / "model.safetensors"))
    save_file(changed, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize(
    "name",
    [
        *("google--gemma-3-27b-it", "google--gemma-4-26B-A4B", "nvidia--Gemma-4-31B-IT-NVFP4"),
        *(
            "microsoft--Phi-3-mini-128k-instruct",
            "mistralai--Mistral-7B-v0.1",
            "mistralai--Mixtral-8x7B-v0.1",
        ),
        "moonshotai--Kimi-K2.5",
    ],
)
@pytest.mark.slow
def test_a_published_config_has_transformers_count(name, published):
    import torch
    import transformers

    config = transformers.AutoConfig.from_pretrained(published / name, trust_remote_code=False)
    kind = transformers.AutoModelForImageTextToText if "emma" in name else transformers.AutoModelForCausalLM
    with torch.device("meta"):
        theirs = kind.from_config(config.text_config if "Kimi" in name else config, trust_remote_code=False)
    assert (
        tm.count_parameters(create(json.loads((published / name / "config.json").read_text())))
        == theirs.num_parameters()
    )


def test_gemma3_4b_has_seven_page_tables():
    assert (
        len(Layout.of(create({"model_type": "gemma3_text", "num_hidden_layers": 34}).cache_specs).groups) == 7
    )


@pytest.mark.parametrize("name", ["gemma3", "gemma4", "gemma4-moe", "phi3", "gpt2", "glm4-moe"])
def test_the_published_spelling_is_the_saved_one(name):
    model_type, settings = FAMILIES[name]
    given = create(COMMON | settings | {"model_type": model_type})
    saved = create(json.loads((checkpoint(name) / "config.json").read_text()))
    assert given.cache_specs == saved.cache_specs
    for ours, theirs in zip(given.layers, saved.layers, strict=True):
        assert (ours.self_attn.rope, ours.self_attn.scale) == (theirs.self_attn.rope, theirs.self_attn.scale)


@pytest.mark.parametrize("kind", ["su", "yarn"])
def test_phi3_has_two_old_names_for_longrope(kind):
    config = COMMON | FAMILIES["phi3"][1] | {"model_type": "phi3"}
    old = config | {"rope_parameters": None, "rope_scaling": families.LONGROPE | {"type": kind}}
    assert create(old).config.rope == create(config).config.rope


def test_longrope_goes_by_the_length_that_a_request_can_reach(tmp_path):
    theirs = families.make_reference("phi3", families.PHI3 | {"original_max_position_embeddings": 16})
    theirs.save_pretrained(tmp_path)
    for length in (16, 17):
        assert_logits(tmp_path, theirs, TOKENS[:, :length])
    llm = tm.LLM(tmp_path, block_size=4, max_num_batched_tokens=16)
    params = [tm.SamplingParams(temperature=0, max_tokens=count, logprobs=-1) for count in (5, 6)]
    for _ in range(2):  # The two share a step, and then each finds its own pages.
        results = llm.generate([{"prompt_token_ids": TOKENS[0, :12].tolist()}] * 2, params)
        for result in results:
            (output,) = result.outputs
            expected = reference_logits(theirs, [result.prompt_token_ids + output.token_ids[:-1]])[0, 11:]
            found = [[step[token].logprob for token in sorted(step)] for step in output.logprobs]
            np.testing.assert_allclose(found, log_softmax(expected), atol=1e-4, rtol=0)
    assert [result.num_cached_tokens for result in results] == [8, 8]


def test_gpt2_as_published_has_no_prefix_and_has_masks(tmp_path):
    def published(stored):
        bare = {name.removeprefix("transformer."): tensor for name, tensor in stored.items()}
        masks = {
            "h.0.attn.bias": np.tri(8, dtype="f")[None, None],
            "h.0.attn.masked_bias": np.array(-1e4, "f"),
        }
        return bare | masks | {"lm_head.weight": bare["wte.weight"].copy()}

    model = tm.load(rewritten("gpt2", tmp_path, published))
    assert_logits(tmp_path, families.reference("gpt2"))
    tm.save(model, tmp_path / "saved", format="safetensors")
    assert model.lm_head is None and not differences(bits_of(tmp_path / "saved"), bits_of(tmp_path))


def test_learned_positions_end():
    model = tm.load(checkpoint("gpt2"))
    for inputs in ({}, {"position_ids": np.arange(129)[None]}, {"segment_ids": np.zeros((1, 129), int)}):
        with pytest.raises(tm.Error, match="Position 128 is outside the model's 128 learned positions"):
            model.prepare(random_tokens(1, 129), **inputs)
    model.prepare(random_tokens(1, 129), segment_ids=np.arange(129)[None] // 100)
    assert np.isnan(model.embed_positions(np.array([-1, 128]))).all()
    with pytest.raises(tm.Error, match="context is 128"):
        tm.LLM(model, max_model_len=129)


@pytest.mark.parametrize(
    ("outer", "name", "tower"),
    [("mistral3", "ministral3", "multi_modal_projector"), ("kimi_k25", "deepseek", "mm_projector")],
)
def test_the_language_model_of_a_larger_checkpoint(outer, name, tower, tmp_path):
    towers = {f"{part}.norm.weight": np.ones(3, "f") for part in ("vision_tower", tower)}
    rewritten(
        name, tmp_path, lambda stored: {f"language_model.{key}": x for key, x in stored.items()} | towers
    )
    text = json.loads((tmp_path / "config.json").read_text())
    config = {"model_type": outer, "text_config": text, "vision_config": {"patch_size": 14}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert_logits(tmp_path, families.reference(name))
    with pytest.raises(tm.Error, match="text only"):
        tm.load(tmp_path)(TOKENS, pixel_values=np.zeros((1, 3, 4, 4)))


def test_tensors_that_no_layer_reads_are_carried_along(tmp_path):
    spare = {f"model.layers.3.self_attn.{p}.weight": np.ones(3, "f") for p in ("k_proj", "v_proj", "k_norm")}
    tm.load(rewritten("gemma4", tmp_path, lambda stored: stored | spare))
    tm.load(
        rewritten(
            "glm4-moe", tmp_path, lambda stored: stored | {"model.layers.2.enorm.weight": np.ones(3, "f")}
        )
    )
    with pytest.raises(tm.Error, match="1 unused"):
        tm.load(rewritten("gemma3", tmp_path, lambda stored: stored | dict([spare.popitem()])))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("mistral", {"sliding_window": 5, "head_dim": 24}),
        (
            "ministral",
            {"sliding_window": 5, "head_dim": 16, "layer_types": ["full_attention", "sliding_attention"]},
        ),
        ("gpt2", {"scale_attn_weights": False, "tie_word_embeddings": False, "activation_function": "relu"}),
        ("phi3", {"tie_word_embeddings": True}),
        ("ministral3", FAMILIES["ministral3"][1] | {"sliding_window": 5}),
        ("mixtral", {"sliding_window": 5}),
        ("gemma4_text", families.GEMMA4_MOE | {"attention_k_eq_v": False, "attention_bias": True}),
    ],
)
def test_relatives_in_transformers_own_format(model_type, settings, tmp_path):
    theirs = families.make_reference(model_type, settings)
    theirs.save_pretrained(tmp_path, save_original_format=False)
    assert_logits(tmp_path, theirs)


@pytest.mark.slow
@pytest.mark.parametrize("format", ["fp8-24x32-bf16", "awq", "gptq-4-act-order"])
def test_a_quantized_tensor_of_unequal_parts(format, tmp_path):
    source, theirs = publish("phi3", format, tmp_path / "source")
    assert_logits(source, theirs)
    tm.save(tm.load(source), tmp_path / "saved", format="safetensors")
    assert not differences(bits_of(tmp_path / "saved"), bits_of(source))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("name", "more"),
    [
        ("phi3", {}),
        ("gpt2", {}),
        ("gpt2", {"use_dora": True, "bias": "all", "modules_to_save": ["wpe", "ln_f"]}),
    ],
)
def test_adapters_of_fused_layers_come_from_peft_and_go_back(name, more, tmp_path):
    import peft
    import torch

    torch.manual_seed(0)
    base = families.reference(name)
    patterns = {"rank_pattern": {"c_attn": 2, "qkv_proj": 2}, "alpha_pattern": {"c_fc": 3, "gate_up_proj": 3}}
    config = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False, **patterns, **more)
    theirs = peft.get_peft_model(copy.deepcopy(base), config).eval()
    for parameter in theirs.parameters():
        parameter.data += 0.02 * parameter.requires_grad * torch.randn_like(parameter)
    theirs.save_pretrained(tmp_path / "theirs")
    expected = reference_logits(theirs, TOKENS)
    tm.load_lora(model := tm.load(checkpoint(name)), tmp_path / "theirs")
    np.testing.assert_allclose(forward(model, TOKENS), expected, atol=1e-4)
    tm.save_lora(model, tmp_path / "ours")
    back = peft.PeftModel.from_pretrained(copy.deepcopy(base), tmp_path / "ours").eval()
    np.testing.assert_allclose(reference_logits(back, TOKENS), expected, atol=1e-4)
    if not more:
        llm = tm.LLM(checkpoint(name), max_lora_rank=4, max_num_batched_tokens=24)
        params = tm.SamplingParams(max_tokens=1, logprobs=-1)
        (result,) = llm.generate(TOKENS[0], params, lora=tmp_path / "theirs")
        (step,) = result.outputs[0].logprobs
        np.testing.assert_allclose(
            [step[t].logprob for t in sorted(step)], log_softmax(expected[0, -1]), atol=1e-4
        )


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gpt2", "gemma4"])
def test_verify_and_a_recipe_follow_what_passes_between_layers(name):
    assert max(each.absolute for each in compare(checkpoint(name), 12)) < 1e-4
    model = tm.load(checkpoint(name), quantization="int4:g32")
    (result,) = tm.LLM(model).generate(TOKENS[0], tm.SamplingParams(max_tokens=1, logprobs=-1))
    (step,) = result.outputs[0].logprobs
    dense = log_softmax(forward(model, TOKENS)[0, -1])
    np.testing.assert_allclose([step[token].logprob for token in sorted(step)], dense, atol=2e-3)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma4", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("gemma4", {"num_kv_shared_layers": 3}, "num_kv_shared_layers"),
        ("gemma4", {"per_layer_config": {"1": {"intermediate_size": 8}}}, "per_layer_config"),
        ("gemma4-moe", {"top_k_experts": 7}, "top_k_experts"),
        ("gpt2", {"add_cross_attention": True}, "add_cross_attention"),
        (
            "phi3",
            {"rope_parameters": families.PHI3["rope_parameters"], "partial_rotary_factor": 1},
            "8 values",
        ),
        ("ministral3", {"rope_parameters": families.YARN}, "llama_4_scaling_beta"),
    ],
)
def test_what_cannot_be_honoured_is_refused(name, change, message, tmp_path):
    with pytest.raises(tm.Error, match=message):
        tm.load(variant(name, tmp_path, **change), weights="abstract")


def test_a_layer_reads_only_the_keys_of_an_earlier_one_like_it():
    config, init = DecoderConfig.read(COMMON), Init(np.dtype("f"))

    def build(*options):
        blocks = [
            Block(config, init, Attention(config, init, **each), GatedMLP(config, init)) for each in options
        ]
        return CausalLM(config, init, blocks)

    assert build({}, {"source": 0}).layers[1].self_attn.k_proj is None
    for options in (({"source": 1}, {}), ({}, {"source": 0, "reach": Sliding(3)})):
        with pytest.raises(tm.Error, match="cannot read the keys and values"):
            build(*options)


def test_an_adapter_of_mixtral_from_transformers_4(tmp_path):
    a, b = (np.random.default_rng(0).normal(size=shape).astype("f") for shape in ((2, 64), (96, 2)))
    module = "base_model.model.model.layers.0.block_sparse_moe.experts.1.w3"
    save_file(
        {f"{module}.lora_A.weight": a, f"{module}.lora_B.weight": b}, tmp_path / "adapter_model.safetensors"
    )
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": 2, "alpha_pattern": {"w3": 6}}
    (tmp_path / "adapter_config.json").write_text(json.dumps(config))
    model = tm.load(checkpoint("mixtral"))
    before = np.array(model.layers[0].mlp.experts.up_proj.weight[...])
    tm.load_lora(model, tmp_path)
    before[1] += 3 * (b @ a).T
    np.testing.assert_allclose(model.layers[0].mlp.experts.up_proj.weight[...], before, atol=1e-5)
