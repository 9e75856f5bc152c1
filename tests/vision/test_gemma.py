"""Gemma 3 and 4 with images, whose tokens see each other both ways, against transformers."""

import functools
import json
import os
import subprocess
import sys

import jax
import numpy as np
import pytest
from flax import nnx

import tpu_models as tm
from tests import families
from tests.checkpoints.folders import bits_of, differences
from tests.vision.tiny import picture
from tpu_models.checkpoints.convert import convert
from tpu_models.kernels import cpu

BEGIN, END, IMAGE, NEWLINE = 125, 126, 127, 10
TOWER = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
TEXT = families.COMMON | {"max_position_embeddings": 512}
CONFIGS = {
    "gemma3": {
        "text_config": TEXT | families.GEMMA3,
        "vision_config": TOWER | {"image_size": 24, "patch_size": 4, "vision_use_head": False},
        "mm_tokens_per_image": 9,
        "boi_token_index": BEGIN,
        "eoi_token_index": END,
        "image_token_index": IMAGE,
    },
    "gemma4": {
        "text_config": TEXT | families.GEMMA4_SHARED | {"use_bidirectional_attention": "vision"},
        "vision_config": TOWER
        | {"num_key_value_heads": 1, "head_dim": 12, "patch_size": 2, "pooling_kernel_size": 2}
        | {"position_embedding_size": 160, "use_clipped_linears": True, "standardize": True},
        "boi_token_id": BEGIN,
        "eoi_token_id": END,
        "image_token_id": IMAGE,
    },
}
PROCESSORS = {
    "gemma3": ("Gemma3ImageProcessorPil", {"size": {"height": 24, "width": 24}}),
    "gemma4": ("Gemma4ImageProcessorPil", {"patch_size": 2, "pooling_kernel_size": 2, "max_soft_tokens": 70}),
}
TYPES = {"gemma3": "token_type_ids", "gemma4": "mm_token_type_ids"}
both = pytest.mark.parametrize("name", CONFIGS)
forward = jax.jit(lambda model, inputs: model(**inputs))


@functools.cache
def made(name):
    """transformers' model and image processor, and their folder."""
    import torch
    import transformers

    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(name, **json.loads(json.dumps(CONFIGS[name])))
    model = transformers.AutoModelForImageTextToText.from_config(config, attn_implementation="eager")
    for key, tensor in families.randomized(model.float().eval()).state_dict().items():
        if key.endswith(("_min", "_max")):
            tensor.fill_(1.5 if key.endswith("_max") else -1.2)
    kind, settings = PROCESSORS[name]
    processor, folder = getattr(transformers, kind)(**settings), families.scratch_folder(name)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return model, processor, folder


def inputs_of(name, *parts):
    """A prompt of images and lists of tokens, as transformers' processor would give it."""
    pixels = dict(made(name)[1]([part for part in parts if not isinstance(part, list)], return_tensors="np"))
    counts = iter(pixels.pop("num_soft_tokens_per_image", [9] * len(parts)))
    pixels.pop("num_crops", None)
    spelled = [part if isinstance(part, list) else [BEGIN, *[IMAGE] * next(counts), END] for part in parts]
    return pixels | {"input_ids": np.concatenate(spelled).astype(int)[None]}


def expected(name, inputs):
    inputs = {TYPES[name]: (inputs["input_ids"] == IMAGE).astype(int)} | inputs
    return families.reference_logits(made(name)[0], inputs.pop("input_ids"), **inputs)


def text(count, seed=0):
    return np.random.default_rng(seed).integers(20, 120, count).tolist()


@both
def test_the_dense_pass(name):
    inputs = inputs_of(name, text(3), picture(30, 50), text(2), picture(64, 20), text(4))
    model = tm.load(made(name)[2])
    assert tm.count_parameters(model) == made(name)[0].num_parameters()
    wanted = expected(name, inputs)
    np.testing.assert_allclose(forward(model, inputs), wanted, atol=1e-4, rtol=0)
    causal = inputs | {TYPES[name]: np.zeros_like(inputs["input_ids"])}
    assert np.abs(expected(name, causal) - wanted).max() > 0.01


@pytest.mark.slow
@both
def test_token_types_and_gradients(name, tmp_path):
    import copy

    import torch

    inputs = inputs_of(name, text(3), picture(30, 50), text(2))
    inputs[TYPES[name]] = (inputs["input_ids"] == IMAGE) * (np.arange(inputs["input_ids"].size) < 10)
    twin = copy.deepcopy(made(name)[0])
    twin(**{key: torch.tensor(x) for key, x in inputs.items()}, use_cache=False).logits.std().backward()
    for parameter in twin.parameters():
        parameter.data = parameter.grad
    twin.save_pretrained(tmp_path)
    ours = jax.jit(nnx.grad(lambda model: model(**inputs, remat=True).std(ddof=1)))(tm.load(made(name)[2]))
    theirs = nnx.state(tm.load(tmp_path), nnx.Param)
    for (path, got), (_, want) in zip(*map(nnx.to_flat_state, (ours, theirs)), strict=True):
        np.testing.assert_allclose(got[...], want[...], atol=1e-5, rtol=1e-3, err_msg=str(path))


def check_engine(name, hits=True, **settings):
    rows = 9 if name == "gemma3" else 70
    sizes = {"block_size": 4, "max_model_len": 200, "max_num_seqs": 3, "max_num_batched_tokens": rows + 2}
    llm = tm.LLM(made(name)[2], **sizes, **settings)
    wide, tall = picture(30, 50), picture(64, 20)
    stem = text(4 + (-inputs_of(name, wide)["input_ids"].size - 2) % 4)
    params = tm.SamplingParams(temperature=0, max_tokens=3, logprobs=-1)

    def run(*prompts):
        given = [inputs_of(name, *parts) for parts in prompts]
        requests = [
            {
                "prompt_token_ids": inputs["input_ids"][0].tolist(),
                "multi_modal_data": {"image": [part for part in parts if not isinstance(part, list)]},
            }
            for inputs, parts in zip(given, prompts, strict=True)
        ]
        results = llm.generate(requests, params)
        for inputs, result in zip(given, results, strict=True):
            tokens = [result.prompt_token_ids + result.outputs[0].token_ids[:-1]]
            logits = expected(name, inputs | {"input_ids": np.array(tokens)})[0, -3:]
            found = [[step[token].logprob for token in sorted(step)] for step in result.outputs[0].logprobs]
            np.testing.assert_allclose(found, families.log_softmax(logits), atol=1e-4, rtol=0)
        return results

    first, *_ = run([stem, wide, text(1), tall, text(2)], [tall, text(5)], [text(9, seed=1), wide])
    if not hits:
        return
    end = first.prompt_token_ids.index(END)
    # The last whole page that these two prompts share ends inside the image, so the hit stops before it.
    assert end % 4 in (1, 2)
    (again,) = run([stem, wide, text(3, seed=2)])
    assert again.num_cached_tokens == (len(stem) + 1) // 4 * 4
    (longer,) = run([stem, wide, text(1), tall, text(7, seed=3)])
    assert longer.num_cached_tokens > end


@pytest.mark.skipif(not cpu.available(), reason="the native kernels are not built")
@both
def test_the_engine_cuts_no_image(name):
    check_engine(name, backend="cpu")


@pytest.mark.slow
def test_the_engine_on_xla():
    check_engine("gemma3", backend="xla")


def test_what_cannot_run_is_refused_by_name():
    llm = tm.LLM(made("gemma4")[2], max_num_batched_tokens=32, max_model_len=200)
    with pytest.raises(tm.Error, match=r"one step must hold them all.*max_num_batched_tokens"):
        llm.generate({"prompt_token_ids": [IMAGE], "multi_modal_data": {"image": picture(30, 50)}})
    with pytest.raises(tm.Error, match="'audio'"):
        llm.generate({"prompt_token_ids": [5], "multi_modal_data": {"audio": [np.zeros(9)]}})
    model, inputs = tm.load(made("gemma4")[2]), inputs_of("gemma4", picture(30, 50))
    for change, message in [
        ({"input_features": np.zeros((1, 4, 8))}, "audio is not supported"),
        ({"image_position_ids": None}, "needs `image_position_ids`"),
        ({"image_position_ids": inputs["image_position_ids"] + 200}, "below 160"),
        ({"pixel_values": inputs["pixel_values"][..., :5]}, "`pixel_values` must be"),
    ]:
        with pytest.raises(tm.Error, match=message):
            model(**inputs | change)


@pytest.mark.parametrize("size", [(30, 50), (3, 900), (700, 2), (1, 1), (481, 479)])
@both
def test_pixels_equal_transformers(name, size):
    processor = tm.load(made(name)[2], weights="abstract").processor(made(name)[2], None)
    item = processor.read("image", picture(*size), {}, 1000)
    theirs = inputs_of(name, picture(*size))
    assert processor.expand(item) == theirs.pop("input_ids")[0].tolist()
    for ours, wanted in zip(processor.inputs("image", item.pieces[0]), theirs.values(), strict=True):
        np.testing.assert_allclose(ours, wanted, atol=1e-6)


def test_the_blank_lines_around_a_gemma3_image_join_their_neighbours():
    processor = tm.load(made("gemma3")[2], weights="abstract").processor(None, None)
    processor.tokenize = lambda newlines: [NEWLINE + len(newlines)]
    spaced = processor.unwrap("image", [5, NEWLINE + 1, BEGIN, BEGIN, 6, NEWLINE + 1])
    assert spaced == [5, NEWLINE + 3, BEGIN, NEWLINE + 4, BEGIN, NEWLINE + 2, 6, NEWLINE + 1]


@pytest.mark.slow
@both
def test_converting_saving_and_leaving_the_tower_out(name, tmp_path):
    reference, _, folder = made(name)
    convert(folder, tmp_path / "orbax")
    tm.save(tm.load(tmp_path / "orbax"), tmp_path / "back", format="safetensors")
    assert not differences(bits_of(tmp_path / "back"), bits_of(folder))
    reference.save_pretrained(tmp_path / "own", save_original_format=False)
    tokens = np.array([text(12)])
    wanted = families.reference_logits(reference, tokens)
    for source in (tmp_path / "own", folder):
        alone = tm.load(source, language_model_only=True)
        np.testing.assert_allclose(forward(alone, {"input_ids": tokens}), wanted, atol=1e-4)
    assert not any(spec.two_way for spec in alone.cache_specs)
    inputs = inputs_of(name, picture(30, 50))
    assert np.isfinite(forward(tm.load(folder, weights="random", dtype="bfloat16"), inputs)).all()


@pytest.mark.slow
def test_captured_weights_look_ahead_within_an_image():
    inputs = inputs_of("gemma3", text(3), picture(30, 50), text(2))
    logits, seen = tm.capture(tm.load(made("gemma3")[2]), ["layers.1.self_attn.weights"], **inputs)
    np.testing.assert_allclose(logits, expected("gemma3", inputs), atol=1e-4)
    ahead = np.triu(seen["layers.1.self_attn.weights"][0, 0], 1) > 0
    image = inputs["input_ids"][0] == IMAGE
    np.testing.assert_array_equal(ahead, np.triu(np.outer(image, image), 1))


@pytest.mark.slow
def test_the_towers_attention_weights_are_those_of_transformers():
    inputs = inputs_of("gemma3", text(3), picture(30, 50), picture(64, 20))
    theirs, _, folder = made("gemma3")
    outputs, path = [], "vision_tower.encoder.layers.1.self_attn"
    with theirs.model.get_submodule(path).register_forward_hook(lambda _, __, y: outputs.append(y)):
        expected("gemma3", inputs)
    _, seen = tm.capture(tm.load(folder), [f"{path}.weights"], **inputs)
    np.testing.assert_allclose(seen[f"{path}.weights"], outputs[0][1], atol=1e-5)


@pytest.mark.slow
def test_on_a_mesh():
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "4"}
    done = subprocess.run(
        [sys.executable, "-m", "tests.vision.test_gemma"], env=environment, capture_output=True, text=True
    )
    assert not done.returncode, done.stderr[-3000:]


if __name__ == "__main__":
    for each in CONFIGS:
        given = inputs_of(each, text(3), picture(30, 50), text(2))
        sharded = tm.load(made(each)[2], mesh={"data": 2, "model": 2})
        np.testing.assert_allclose(forward(sharded, given), expected(each, given), atol=1e-4)
        check_engine(each, hits=False, mesh={"data": 2, "model": 2})
