import base64
import functools
import io
import json
import pickle
import shutil
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

import tpu_models as tm
from tests import families
from tests.compiles import compilations
from tests.texts import text_checkpoint
from tests.vision import tiny
from tests.vision.processors import INPUTS, qwen_inputs
from tests.vision.tiny import IMAGE, VIDEO, clip, picture
from tpu_models.engine.device import encoder
from tpu_models.engine.frontend.multimodal import Attacher
from tpu_models.engine.frontend.tokenizer import Tokenizer

SCORED = tm.SamplingParams(temperature=0, max_tokens=5, ignore_eos=True, logprobs=-1, prompt_logprobs=-1)
GREEDY = tm.SamplingParams(temperature=0, max_tokens=3, ignore_eos=True, logprobs=-1)
SIZES = {"max_num_batched_tokens": 16, "max_num_seqs": 4, "block_size": 4, "max_model_len": 256}


def engine(name, **options):
    longer = {"max_model_len": 512} if name == "smolvlm" else {}  # Its markers are spelled in bytes here.
    return tm.LLM(tiny.checkpoint(name), **SIZES | longer | options)


shared = functools.cache(engine)


def prompt(text, **data):
    return {"prompt": text, "multi_modal_data": data}


def assert_equals_transformers(result, name, inputs):
    """Every log-probability that the result has, against one pass over the prompt and the completion."""
    assert result.prompt_token_ids == inputs["input_ids"][0].tolist()
    (output,) = result.outputs
    more = {"input_ids": output.token_ids[:-1], "attention_mask": 1, "mm_token_type_ids": 0}
    for key in more.keys() & inputs.keys():
        inputs = inputs | {key: np.hstack([inputs[key], np.full((1, len(output.token_ids) - 1), more[key])])}
    rows = (result.prompt_logprobs or [None])[1:] + output.logprobs
    ours = [[row[token].logprob for token in range(len(row))] for row in rows]
    np.testing.assert_allclose(
        ours, families.log_softmax(tiny.reference_logits(name, inputs))[0, -len(rows) :], atol=1e-4
    )


@pytest.mark.parametrize("backend", ["auto", pytest.param("xla", marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "name",
    [
        "qwen",
        "llama4",
        "qwen3",
        "smolvlm",
        *(pytest.param(x, marks=pytest.mark.slow) for x in ("qwen3-moe", "qwen3.5")),
    ],
)
def test_a_batch_whose_images_span_chunks_equals_transformers(name, backend):
    cases = [
        (f"a{IMAGE[name]}bc{IMAGE[name]}d", [picture(57, 83), picture(10, 13, 1)]),
        ("text alone", []),
        (IMAGE[name], [picture(200, 47, 2)]),
    ]
    llm = shared(name) if backend == "auto" else engine(name, backend=backend)
    results = llm.generate([prompt(text, image=images) for text, images in cases], SCORED)
    for result, (text, images) in zip(results, cases, strict=True):
        assert_equals_transformers(result, name, INPUTS[name]([text], images))


@pytest.mark.parametrize("name", ["qwen", "qwen3", pytest.param("qwen3.5", marks=pytest.mark.slow)])
def test_video_keeps_its_time_through_prefill_and_decode(name):
    text, frames, image = f"{VIDEO}a{IMAGE['qwen']}{VIDEO}", clip(7, 24, 32), picture(30, 30)
    given = prompt(text, image=image, video=[(frames, {"fps": 0.7}), list(frames[:4])])
    (result,) = shared(name).generate(given, SCORED)
    assert_equals_transformers(result, name, INPUTS[name]([text], [image], [frames, frames[:4]], [0.7, 2]))


@pytest.mark.parametrize("name", ["qwen", pytest.param("llama4", marks=pytest.mark.slow)])
def test_prefixes_and_encodings_are_reused_for_the_same_pixels_only(name):
    llm, text, image = shared(name), f"look {IMAGE[name]} what is it?", picture(48, 48, 7)
    encoded, other = llm.engine._runner.inputs[0], np.array(image)
    other[-1, -1] ^= 255
    image.save(file := io.BytesIO(), "PNG")
    (first,) = llm.generate(prompt(text, image=image), GREEDY)
    before = encoded.encoded
    (again,) = llm.generate(prompt(text, image=file.getvalue()), GREEDY)
    (moved,) = llm.generate(prompt(f"so {text}", image=image), GREEDY)
    assert encoded.encoded == before
    (changed,) = llm.generate(prompt(text, image=other), GREEDY)
    assert encoded.encoded > before
    assert 4 <= changed.num_cached_tokens < len(first.prompt_token_ids) - 20 < again.num_cached_tokens
    for result, words, pixels in ((again, text, image), (moved, f"so {text}", image), (changed, text, other)):
        assert_equals_transformers(result, name, INPUTS[name]([words], [Image.fromarray(np.array(pixels))]))


def test_the_same_bytes_in_another_shape_or_at_another_rate_share_no_prefix():
    llm, frames = shared("qwen"), clip(4, 16, 32)
    for rate in (1, 4):
        (result,) = llm.generate(prompt(f"{VIDEO}ok?", video=(frames, {"fps": rate})), GREEDY)
        assert_equals_transformers(
            result, "qwen", qwen_inputs([f"{VIDEO}ok?"], videos=[frames], rates=[rate])
        )
    for shape in ((16, 32, 3), (32, 16, 3)):
        text, image = f"{IMAGE['qwen']}ok?", frames[0].reshape(shape)
        (result,) = llm.generate(prompt(text, image=image), GREEDY)
        assert_equals_transformers(result, "qwen", qwen_inputs([text], [image]))


@pytest.mark.slow
def test_preemption_and_a_full_encoder_cache_change_nothing(monkeypatch):
    monkeypatch.setattr(encoder, "CACHE_BYTES", 1)
    llm, text = engine("qwen", num_blocks=14, max_model_len=48), f"a{IMAGE['qwen']}b"
    images = [picture(32, 32, seed) for seed in range(3)]
    params = tm.SamplingParams(temperature=0, max_tokens=20, ignore_eos=True, logprobs=-1)
    for result, image in zip(
        llm.generate([prompt(text, image=each) for each in images], params), images, strict=True
    ):
        assert_equals_transformers(result, "qwen", qwen_inputs([text], [image]))
    assert llm.stats()["preemptions"]
    assert len(llm.engine._runner.inputs[0]._cache) == 1


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen", "llama4"])
def test_after_warmup_no_image_size_compiles(name):
    llm = engine(name, max_num_batched_tokens=24)
    llm.warmup()
    with compilations() as seen:
        for height, width in ((9, 9), (33, 90), (80, 80), (500, 60)):
            llm.generate(
                prompt(f"a{IMAGE[name]}", image=picture(height, width)), tm.SamplingParams(temperature=0)
            )
    assert not seen


def test_warmup_follows_the_engines_own_pixel_limit():
    """A token has 64 pixels and four patches. The checkpoint allows 125 tokens."""
    model = tm.load(tiny.checkpoint("qwen"), weights="abstract")
    for tokens, buckets in ((60, [64]), (300, [64, 256, 512])):
        processor = Attacher(model, Tokenizer(None), {"max_pixels": 64 * tokens}).processor
        assert [len(patches) // 4 for patches, _ in processor.shapes(4096)] == buckets


@pytest.mark.parametrize("name", ["qwen", "llama4"])
def test_expanded_token_ids_need_no_tokenizer(name, tmp_path):
    shutil.copytree(tiny.checkpoint(name), tmp_path / "m", ignore=shutil.ignore_patterns("tokenizer*"))
    inputs = INPUTS[name]([f"a{IMAGE[name]}b"], [image := picture(40, 30)])
    given = {"prompt_token_ids": inputs["input_ids"][0], "multi_modal_data": {"image": [image]}}
    assert_equals_transformers(tm.LLM(tmp_path / "m", **SIZES).generate(given, GREEDY)[0], name, inputs)


def test_chat_takes_parts_through_the_processors_template(tmp_path):
    images, frames = [picture(24, 24, seed) for seed in range(3)], clip(2, 16, 16)
    images[0].save(file := io.BytesIO(), "PNG")
    images[1].save(tmp_path / "second.png")
    parts = [
        {
            "type": "image_url",
            "image_url": {"url": f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"},
        },
        {"type": "text", "text": "or"},
        {"type": "image", "path": str(tmp_path / "second.png")},
        {"type": "video", "video": list(frames)},
    ]
    last = {"role": "user", "content": [{"type": "image_pil", "image_pil": images[2]}]}
    messages = [{"role": "user", "content": parts}, {"role": "assistant", "content": "no"}, last]
    text = f"user:{IMAGE['qwen']}or{IMAGE['qwen']}{VIDEO};assistant:no;user:{IMAGE['qwen']};assistant:"
    (result,) = shared("qwen").chat(messages, GREEDY)
    assert_equals_transformers(result, "qwen", qwen_inputs([text], images, [frames], [2]))
    streamed = [token for delta in shared("qwen").stream(messages, GREEDY) for token in delta.token_ids]
    assert streamed == result.outputs[0].token_ids


def test_a_prompt_may_set_its_own_pixel_limit():
    given = prompt(IMAGE["qwen"], image=picture(80, 80)) | {"mm_processor_kwargs": {"max_pixels": 1024}}
    (result,) = shared("qwen").generate(given, GREEDY)
    assert result.prompt_token_ids.count(tiny.IDS["<|image_pad|>"]) == 16


def test_attachments_are_plain_data():
    request = shared("qwen").frontend.prepare(prompt(IMAGE["qwen"], image=picture(24, 24)), GREEDY)
    assert b"PIL" not in (data := pickle.dumps(request.attachments))
    assert pickle.loads(data).identity(0, 8) == request.attachments.identity(0, 8) != b""


@pytest.mark.slow
def test_speculation_after_an_image_changes_nothing():
    text, image = f"ababab{IMAGE['qwen']}ababab", picture(40, 56)
    llm = engine("qwen", speculative_config={"method": "ngram", "num_speculative_tokens": 3})
    params = tm.SamplingParams(temperature=0, max_tokens=12, logprobs=-1, logit_bias={97: 50, 98: 50})
    (result,) = llm.generate(prompt(text, image=image), params)
    assert_equals_transformers(result, "qwen", qwen_inputs([text], [image]))
    assert llm.stats()["accepted_tokens"]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "backend"), [("qwen", "xla"), ("llama4", "auto")])
def test_bfloat16_stays_near(name, backend):
    text, image = f"a{IMAGE[name]}b", picture(40, 56)
    (result,) = engine(name, dtype="bfloat16", backend=backend).generate(prompt(text, image=image), GREEDY)
    wanted = families.log_softmax(tiny.reference_logits(name, INPUTS[name]([text], [image])))[0, -1]
    first = result.outputs[0].logprobs[0]
    np.testing.assert_allclose([first[token].logprob for token in range(len(wanted))], wanted, atol=0.15)


@pytest.mark.slow
def test_qwens_published_tokenizer_template_and_settings(published, tmp_path):
    real = published / "Qwen--Qwen2.5-VL-3B-Instruct"
    for name in ("tokenizer_config.json", "chat_template.json", "preprocessor_config.json"):
        shutil.copy(real / name, tmp_path)
    for name in ("vocab.json", "merges.txt"):
        shutil.copy(published / "Qwen--Qwen2.5-7B-Instruct" / name, tmp_path)
    config = json.loads((real / "config.json").read_text())
    config |= {"num_hidden_layers": 1, "hidden_size": 128, "num_attention_heads": 1, "num_key_value_heads": 1}
    config["vision_config"] |= {"depth": 1, "hidden_size": 64, "out_hidden_size": 128}
    (tmp_path / "config.json").write_text(json.dumps(config))
    llm = tm.LLM(tmp_path, weights="random", **SIZES)
    parts = [{"type": "image", "image": picture(100, 200)}, {"type": "text", "text": "What is it?"}]
    (result,) = llm.chat([{"role": "user", "content": parts}], tm.SamplingParams(max_tokens=1))
    assert llm.get_tokenizer().decode(result.prompt_token_ids) == (
        "<|im_start|>system\nYou are a helpful assistant.<|im_end|>\n<|im_start|>user\n<|vision_start|>"
        f"{'<|image_pad|>' * 4 * 7}<|vision_end|>What is it?<|im_end|>\n<|im_start|>assistant\n"
    )


SMALL = picture(16, 16)


@pytest.mark.parametrize(
    ("name", "given", "message"),
    [
        ("qwen", prompt("none", image=SMALL), r"0 image placeholders \(token 260\) and 1 image\."),
        ("qwen", prompt(IMAGE["qwen"] * 2, image=[SMALL]), "2 image placeholders .* and 1 image"),
        ("qwen", IMAGE["qwen"], "1 image placeholder .* and 0 images"),
        ("qwen", prompt(IMAGE["qwen"] * 4, image=SMALL), "not laid out"),
        ("qwen", prompt(VIDEO, video=[]), "1 video placeholder"),
        ("qwen", prompt(IMAGE["qwen"] * 2, image=[SMALL, b"junk"]), "Image 2: The data is not an image"),
        (
            "qwen",
            prompt(IMAGE["qwen"], image="https://example.invalid/a.png"),
            "is a URL, and none is fetched",
        ),
        ("qwen", prompt(IMAGE["qwen"], image=picture(2, 500)), "at most 200 times"),
        (
            "qwen",
            prompt(IMAGE["qwen"] * 3, image=[picture(88, 88)] * 3),
            "Image 3: It takes 121 tokens.*max_pixels",
        ),
        ("qwen", prompt(VIDEO, video=clip(8, 80, 80)), "Video 1: It takes 400 tokens"),
        ("qwen", prompt("x" * 250 + IMAGE["qwen"], image=SMALL), "with its images it has 257 tokens"),
        ("qwen", prompt("a", audio=b"1"), "takes text and image and video only"),
        ("qwen", {"prompt": "a", "multi_modal_data": [SMALL]}, "is a dict"),
        ("qwen", prompt(IMAGE["qwen"], image=SMALL) | {"mm_processor_kwargs": {"zoom": 1}}, "has 'zoom'"),
        (
            "qwen",
            prompt(IMAGE["qwen"], image=SMALL) | {"mm_processor_kwargs": {"max_pixels": -1}},
            "max_pixels",
        ),
        ("llama4", "<|image|>", "1 image placeholder .* and 0 images"),
        ("llama4", prompt("<|image|><|patch|>", image=SMALL), "outside any image"),
        ("llama4", prompt("a", video=clip(2, 8, 8)), "takes text and image only"),
    ],
)
def test_a_bad_prompt_is_refused_with_its_cause(name, given, message):
    with pytest.raises(tm.Error, match=message):
        shared(name).generate(given)
    assert not shared(name).stats()["waiting"]


@pytest.mark.parametrize(
    "name", ["qwen", "llama4", *(pytest.param(x, marks=pytest.mark.slow) for x in ("qwen3", "smolvlm"))]
)
def test_without_its_tower_a_model_answers_text_alike_and_refuses_images(name):
    llm = engine(name, language_model_only=True)
    assert_equals_transformers(llm.generate("text alone", GREEDY)[0], name, INPUTS[name](["text alone"]))
    with pytest.raises(tm.Error, match="takes text only"):
        llm.chat([{"role": "user", "content": [{"type": "image", "image": SMALL}]}])


@pytest.mark.slow
def test_a_text_model_does_not_import_pillow():
    script = (
        "import sys, tpu_models as tm; tm.LLM(sys.argv[1]).generate({'prompt_token_ids': [1]});"
        "sys.exit('PIL.Image' in sys.modules or 'tpu_models.media' in sys.modules)"
    )
    assert not subprocess.run([sys.executable, "-c", script, families.checkpoint("llama")]).returncode
    with pytest.raises(tm.Error, match="for a model that takes images"):
        tm.LLM(text_checkpoint(), mm_processor_kwargs={"max_pixels": 1})
