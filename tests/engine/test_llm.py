import json
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest

import tpu_models as tm
from tests.compiles import compilations
from tests.families import log_softmax, reference_logits
from tests.texts import BOS, EOS, byte_tokenizer, copy_of, text_checkpoint, text_reference
from tpu_models.evaluation.scoring import log_probs
from tpu_models.kernels import cpu, select

SIZES = {
    "max_num_seqs": 4,
    "max_num_batched_tokens": 16,
    "block_size": 4,
    "max_model_len": 96,
    "num_blocks": 24,
}
PROMPT = [BOS, *b"Once upon a time, upon a hill"]


def engine(source=None, **changes):
    return tm.LLM(source or text_checkpoint(), **SIZES | changes)


@pytest.fixture(scope="module")
def llm():
    return engine()


def complete(llm, prompt=PROMPT, **params):
    (result,) = llm.generate({"prompt_token_ids": prompt}, tm.SamplingParams(**{"temperature": 0} | params))
    return result.outputs[0]


def greedy(count, prompt=PROMPT, adjust=lambda logits, output: logits):
    output = []
    for _ in range(count):
        output.append(
            int(adjust(reference_logits(text_reference(), [prompt + output])[0, -1], output).argmax())
        )
    return output


def test_text_in_and_out(llm):
    (result,) = llm.generate("Once upon a time, upon a hill", tm.SamplingParams(temperature=0))
    (output,) = result.outputs
    assert result.prompt_token_ids == PROMPT
    assert (output.token_ids, output.finish_reason) == (greedy(16), "length")
    assert output.text == byte_tokenizer().decode(output.token_ids, skip_special_tokens=True)
    assert (
        "".join(delta.text for delta in llm.stream(result.prompt, tm.SamplingParams(temperature=0)))
        == output.text
    )


def test_exactly_one_bos_in_chat_and_in_completion(llm):
    parts = [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}]
    first, second = llm.chat([[{"role": "user", "content": "Hi"}], parts])
    assert first.prompt_token_ids == second.prompt_token_ids == [BOS, *b"user:Hi;assistant:"]
    assert llm.generate(first.prompt)[0].prompt_token_ids == first.prompt_token_ids
    assert llm.chat(parts, tools=[{"type": "function"}])[0].prompt.startswith("<s>1 tools")


def test_penalties_and_bias_survive_preemption(llm):
    def adjust(logits, output):
        logits[65] += 3
        seen = list({*PROMPT, *output})
        logits[seen] = np.where(logits[seen] > 0, logits[seen] / 1.3, logits[seen] * 1.3)
        counts = np.bincount(output, minlength=len(logits)) if output else 0 * logits
        return logits + 0.4 * counts - 0.9 * (counts > 0)

    settings = {
        "repetition_penalty": 1.3,
        "frequency_penalty": -0.4,
        "presence_penalty": 0.9,
        "logit_bias": {65: 3},
    }
    plain = tm.SamplingParams(temperature=0, max_tokens=40, ignore_eos=True)
    params = tm.SamplingParams(temperature=0, max_tokens=40, ignore_eos=True, **settings)
    before = llm.stats()["preemptions"]
    first, second = llm.generate([[1, 2, 3], PROMPT], [plain, params])
    assert llm.stats()["preemptions"] > before
    assert (first.outputs[0].token_ids, second.outputs[0].token_ids) == (
        greedy(40, [1, 2, 3]),
        greedy(40, adjust=adjust),
    )


def test_ways_to_stop(llm):
    eager = {"logit_bias": {EOS: 100, 97: 50}}
    assert complete(llm, **eager).token_ids == [EOS]
    held = complete(llm, min_tokens=20, max_tokens=30, **eager)
    assert (held.token_ids, held.text, held.finish_reason) == ([97] * 20 + [EOS], "a" * 20, "stop")
    assert complete(llm, ignore_eos=True, max_tokens=3, **eager).token_ids == [EOS] * 3
    by_id = complete(llm, logit_bias={97: 50}, stop_token_ids=[97])
    assert (by_id.text, by_id.stop_reason) == ("", 97)
    by_text = complete(llm, logit_bias={97: 50}, stop=["b", "aaa"], include_stop_str_in_output=True)
    assert (by_text.text, by_text.token_ids, by_text.stop_reason) == ("aaa", [97] * 3, "aaa")
    assert len(complete(llm, max_tokens=None, ignore_eos=True).token_ids) == 96 - len(PROMPT)


def test_a_seed_gives_the_same_sample_whatever_the_batch(llm):
    params = tm.SamplingParams(seed=7, n=2, top_p=0.9, top_k=100, max_tokens=30, ignore_eos=True)
    alone = [output.token_ids for output in llm.generate([PROMPT], params)[0].outputs]
    others = [tm.SamplingParams(top_k=3, max_tokens=40), tm.SamplingParams(temperature=0, presence_penalty=1)]
    crowded = llm.generate(["x" * 20, "y", PROMPT], [*others, params])[2]
    assert [output.token_ids for output in crowded.outputs] == alone and alone[0] != alone[1]
    assert complete(llm, temperature=1).token_ids != complete(llm, temperature=1).token_ids


def test_logprobs_are_raw_and_the_prompts_ignore_the_prefix_cache(llm):
    complete(llm)
    params = tm.SamplingParams(
        temperature=0.5, logprobs=2, prompt_logprobs=1, max_tokens=3, logit_bias={9: 99}
    )
    (result,) = llm.generate([PROMPT], params)
    tokens = PROMPT + result.outputs[0].token_ids
    expected = log_softmax(reference_logits(text_reference(), [tokens])[0])
    assert result.prompt_logprobs[0] is None
    for position, found in enumerate(result.prompt_logprobs[1:] + result.outputs[0].logprobs):
        ranked = np.argsort(-expected[position]).tolist()
        assert set(found) == {tokens[position + 1], *ranked[: 1 if position < len(PROMPT) - 1 else 2]}
        for token, entry in found.items():
            assert (entry.logprob, entry.rank) == (
                pytest.approx(expected[position, token], abs=1e-4),
                ranked.index(token) + 1,
            )
    assert position == len(tokens) - 2


def test_defaults_and_end_tokens_come_from_the_generation_config(tmp_path):
    folder, expected = copy_of(text_checkpoint(), tmp_path), greedy(6)
    settings = {
        "do_sample": True,
        "temperature": 9,
        "top_k": 1,
        "max_new_tokens": 4,
        "eos_token_id": [EOS, expected[5]],
    }
    (folder / "generation_config.json").write_text(json.dumps(settings))
    llm = engine(folder)
    assert llm.generate([PROMPT])[0].outputs[0].token_ids == expected[:4]
    assert llm.generate([PROMPT], tm.SamplingParams(max_tokens=50))[0].outputs[0].token_ids == expected
    assert llm.generate([PROMPT], tm.SamplingParams(top_k=0, seed=0))[0].outputs[0].token_ids != expected[:4]


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ("", "empty"),
        ({"prompt_token_ids": []}, "empty"),
        ("x" * 95, "too long"),
        ("x" * 10**6, "too long"),
        ({"prompt_token_ids": [1, 258]}, "258 is outside"),
        ({"prompt_token_ids": [-1]}, "-1 is outside"),
        ({"prompt_token_ids": [1.5]}, "integer"),
        ({"prompt_token_ids": [[1], [2, 3]]}, "flat list"),
        ({"text": "Hi"}, "needs a string `prompt`"),
        ("\ud800", "Unicode"),
        (None, "string or"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_a_bad_prompt_is_refused_before_its_batch_runs(llm, prompt, message):
    before = llm.stats()
    with pytest.raises(tm.Error, match=f"Prompt 2 of 2: .*{message}"):
        llm.generate(["fine", prompt])
    assert llm.stats() == before


@pytest.mark.parametrize(
    "params",
    [
        {"temperature": -1},
        {"temperature": float("nan")},
        {"top_p": -0.1},
        {"top_k": 1.5},
        {"n": 0},
        {"max_tokens": 0},
        {"min_tokens": 9, "max_tokens": 8},
        {"stop": [""]},
        {"stop_token_ids": [999]},
        {"logit_bias": {999: 1}},
        {"logit_bias": [1]},
        {"repetition_penalty": 0},
    ],
    ids=str,
)
def test_bad_sampling_parameters_are_named(llm, params):
    with pytest.raises(tm.Error, match=next(iter(params))):
        llm.generate("Hi", tm.SamplingParams(**params))


@pytest.mark.parametrize(
    "settings",
    [
        {"max_model_len": 129},
        {"num_blocks": 23},
        {"block_size": 0},
        {"kv_cache_dtype": "int4"},
        {"backend": "fast"},
    ],
    ids=str,
)
def test_bad_engine_arguments_are_named(settings):
    with pytest.raises(tm.Error, match=next(iter(settings))):
        engine(**settings)


@pytest.mark.parametrize(
    ("messages", "message"),
    [
        ([], "list of messages"),
        ([{"content": "x"}], "role"),
        ([{"role": "robot", "content": "x"}], "no robots"),
    ],
)
def test_a_bad_conversation_is_refused(llm, messages, message):
    with pytest.raises(tm.Error, match=message):
        llm.chat(messages)


def test_chat_template_kwargs_may_set_the_options_of_chat(llm):
    options = {"chat_template": "{{ messages[0].content }}{{ mark }}{{ add_generation_prompt }}", "mark": "!"}
    options["add_generation_prompt"] = False
    assert llm.chat([{"role": "user", "content": "a"}], chat_template_kwargs=options)[0].prompt == "a!False"


def test_ctrl_c_inside_a_step_leaves_the_engine_and_other_streams_usable(llm, monkeypatch):
    stream = llm.stream(PROMPT, tm.SamplingParams(temperature=0, max_tokens=8))
    tokens, runner = next(stream).token_ids, llm.engine._runner

    def lose_the_pools(*arguments):
        jax.tree.map(lambda pool: pool.delete(), runner.pools)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(runner, "forward", lose_the_pools)
        llm.generate(["a", "b"])
    assert tokens + [token for delta in stream for token in delta.token_ids] == greedy(8)
    assert llm.stats()["used_pages"] == llm.stats()["waiting"] == 0


def test_closing_a_stream_frees_its_pages(llm):
    stream = llm.stream("Hello", tm.SamplingParams(ignore_eos=True))
    next(stream)
    assert llm.stats()["used_pages"] > 0
    stream.close()
    assert llm.stats()["used_pages"] == 0


def test_a_stream_that_is_collected_during_a_step_does_no_harm(llm, monkeypatch):
    stream, run = llm.stream("Hello", tm.SamplingParams(ignore_eos=True)), llm.engine._runner.forward
    next(stream)
    monkeypatch.setattr(llm.engine._runner, "forward", lambda plans: stream.close() or run(plans))
    assert complete(llm, max_tokens=4).token_ids == greedy(4)
    assert llm.stats()["used_pages"] == 0


def test_a_step_starts_before_the_last_token_is_read(monkeypatch):
    llm, seen = engine(), []
    forward = llm.engine._runner.forward

    def watched(plans):
        seen.extend(end - len(request.tokens) for request, _, end in plans[0].work)
        return forward(plans)

    monkeypatch.setattr(llm.engine._runner, "forward", watched)
    assert complete(llm, PROMPT[:8], max_tokens=5).token_ids == greedy(5, PROMPT[:8])
    assert seen == [0, 1, 1, 1, 1]


def test_threads_share_an_engine(llm):
    prompts = [[n, n + 1] for n in range(6)]
    with ThreadPoolExecutor(3) as pool:
        outputs = list(pool.map(lambda prompt: complete(llm, prompt, max_tokens=5).token_ids, prompts))
    assert outputs == [greedy(5, prompt) for prompt in prompts]


@pytest.mark.parametrize("backend", ["auto", "xla"])
def test_nothing_compiles_after_warmup(backend):
    llm = engine(backend=backend, max_num_batched_tokens=20, num_blocks=25)
    with compilations() as compiled:
        llm.warmup()
    assert compiled
    settings = [
        {"temperature": 0},
        {"top_k": 99, "logprobs": 30},
        {"structured_outputs": {"regex": "[ab]{9}"}, "logprobs": 0},
        {"prompt_logprobs": 1, "min_tokens": 2, "n": 5},
    ]
    with compilations() as compiled:
        for each in settings:
            llm.generate(["x" * n for n in (1, 50, 7, 18)], tm.SamplingParams(**each))
            llm.generate("y", tm.SamplingParams(**each))
    assert compiled == []


def test_a_live_model_is_left_whole_and_later_changes_do_not_reach_the_engine():
    model = tm.load(text_checkpoint())
    llm = engine(model)
    expected = reference_logits(text_reference(), [PROMPT])
    np.testing.assert_allclose(jax.jit(lambda model: model([PROMPT]))(model), expected, atol=1e-4)
    model.norm.weight[...] *= -1
    assert complete(llm, max_tokens=4).token_ids == greedy(4)
    with pytest.raises(tm.Error, match="quantization"):
        engine(model, quantization="int8")
    with pytest.raises(tm.Error, match="abstract"):
        engine(tm.load(text_checkpoint(), weights="abstract"))
    with pytest.raises(tm.Error, match="abstract"):
        engine(weights="abstract")


def test_a_folder_without_a_tokenizer_takes_token_ids(tmp_path):
    folder = copy_of(text_checkpoint(), tmp_path)
    for path in folder.glob("tokenizer*"):
        path.unlink()
    llm = engine(folder)
    assert complete(llm, max_tokens=3).token_ids == greedy(3)
    with pytest.raises(tm.Error, match="no tokenizer"):
        llm.generate("Hi")


def test_logits_that_overflow_are_an_error_and_not_a_token():
    model = tm.load(text_checkpoint())
    model.norm.weight[...] *= np.nan
    with pytest.raises(tm.Error, match="not finite"):
        engine(model).generate("Hi")


@pytest.mark.parametrize("backend", ["auto", "xla"])
@pytest.mark.parametrize(("dtype", "most"), [("int8", 0.02), ("fp8", 0.08)])
def test_an_8_bit_cache_has_scales(backend, dtype, most):
    """Values are made 1000 times larger, far beyond what either type holds, and the next weight undoes it."""
    model = tm.load(text_checkpoint())
    for layer in model.layers:
        layer.self_attn.v_proj.weight[...] *= 1000
        layer.self_attn.o_proj.weight[...] /= 1000
    found = log_probs(engine(model, backend=backend, kv_cache_dtype=dtype), PROMPT)
    assert 1e-4 < np.abs(found - log_softmax(reference_logits(text_reference(), [PROMPT])[0])).mean() < most


def test_without_native_kernels_xla_runs_with_one_notice(monkeypatch, caplog):
    monkeypatch.setattr(cpu, "available", lambda: False)
    monkeypatch.setattr(cpu, "why_unavailable", lambda: "no compiler was found")
    select.notice.cache_clear()
    assert [engine().stats()["backend"] for _ in range(2)] == ["xla", "xla"]
    assert len(re.findall("no compiler was found", caplog.text)) == 1


@pytest.mark.slow
def test_transformers_can_be_imported_right_after_an_engine_starts():
    script = "import sys, tpu_models as t; t.LLM(sys.argv[1]); from transformers import Qwen2Config; print(1)"
    assert subprocess.check_output([sys.executable, "-c", script, text_checkpoint()]).split() == [b"1"]
