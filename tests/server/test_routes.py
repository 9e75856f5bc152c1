"""Through the official client, against transformers."""

import json
import re

import openai
import pydantic
import pytest
from openai.types import Completion, Model
from openai.types.chat import ChatCompletion, ChatCompletionChunk

import tpu_models as tm
from tests.families import log_softmax, make_reference, reference_logits, scratch_folder
from tests.server.servers import HI, SIZES, greedy, refusal, serving, text_llm, text_of
from tests.texts import BOS, EOS, byte_tokenizer, text_checkpoint, text_reference
from tpu_models.engine.frontend.tokenizer import Tokenizer
from tpu_models.server.openai.logprobs import Columns

CHAT = [BOS, *b"user:Hi;assistant:"]
IDS = {"return_token_ids": True}
PARAMETERS = {"type": "object", "properties": {"to": {"enum": ["Oslo", "Rome"]}}, "required": ["to"]}
TOOLS = [{"type": "function", "function": {"name": "go", "parameters": PARAMETERS}}]


def checked(kind, reply):
    """The client builds its objects without validating them."""
    return kind.model_validate(reply.to_dict(), strict=True)


def expected_logprobs(tokens):
    return log_softmax(reference_logits(text_reference(), [tokens])[0])


def test_a_chat_is_the_answer_of_transformers(server):
    reply = checked(ChatCompletion, server.chat(messages=HI, max_completion_tokens=8))
    (choice,) = reply.choices
    assert (choice.message.content, choice.finish_reason) == (text_of(greedy(CHAT, 8)), "length")
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens, reply.usage.total_tokens) == (19, 8, 27)
    assert server.chat(messages=HI, max_tokens=1).usage.prompt_tokens_details.cached_tokens == 16


def test_a_chat_without_a_limit_goes_on_to_the_end_of_the_context(server):
    assert server.chat(messages=HI, extra_body={"ignore_eos": True}).usage.total_tokens == 128


def test_streamed_choices_add_up_to_whole_ones(server):
    given = {"messages": HI, "max_tokens": 30, "n": 3, "temperature": 1, "seed": 5, "logprobs": True}
    whole = server.chat(**given)
    stream = server.chat(**given, stream=True, stream_options={"include_usage": True})
    *chunks, last = [checked(ChatCompletionChunk, chunk) for chunk in stream]
    assert len({choice.message.content for choice in whole.choices}) == 3
    for choice in whole.choices:
        own = [each for chunk in chunks for each in chunk.choices if each.index == choice.index]
        assert "".join(each.delta.content or "" for each in own) == choice.message.content
        assert [each.delta.role for each in own] == ["assistant"] + [None] * (len(own) - 1)
        assert [each.finish_reason for each in own] == [None] * (len(own) - 1) + [choice.finish_reason]
        tokens = [entry.bytes for each in own for entry in each.logprobs.content]
        assert tokens == [entry.bytes for entry in choice.logprobs.content]
    assert last.choices == [] and last.usage.total_tokens == whole.usage.total_tokens
    assert {(chunk.id, chunk.usage) for chunk in chunks} == {(last.id, None)}


def test_a_stream_is_events_that_end_in_done(server):
    response = server.http.post("/v1/completions", json={"prompt": "a", "stream": True})
    assert response.headers["content-type"].startswith("text/event-stream")
    assert re.fullmatch(r"(data: \{[ -~]+\}\n\n)+data: \[DONE\]\n\n", response.text)
    assert "usage" not in response.text


def test_chat_logprobs_have_each_tokens_own_bytes(server):
    tokens = greedy(CHAT, 12)
    reply = checked(ChatCompletion, server.chat(messages=HI, max_tokens=12, logprobs=True, top_logprobs=3))
    rows = expected_logprobs(CHAT + tokens)[len(CHAT) - 1 : -1]
    assert max(tokens) > 127
    for entry, token, row in zip(reply.choices[0].logprobs.content, tokens, rows, strict=True):
        assert (entry.bytes, entry.logprob) == ([token], pytest.approx(row[token], abs=1e-4))
        assert entry.token == (chr(token) if token < 128 else f"bytes:\\x{token:x}")
        assert [top.logprob for top in entry.top_logprobs] == pytest.approx(sorted(row)[:-4:-1], abs=1e-4)


@pytest.mark.parametrize("prompt", ["ab", ["ab", "c"], [BOS, 97, 98], [[BOS, 97, 98], [BOS, 99]]])
def test_every_form_of_prompt_gets_n_choices_in_order(server, prompt):
    reply = checked(Completion, server.complete(prompt=prompt, n=2, max_tokens=5))
    prompts = [[BOS, 97, 98], [BOS, 99]][: len(reply.choices) // 2]
    assert len(prompts) == (2 if prompt[0] in ("ab", [BOS, 97, 98]) else 1)
    texts = [text_of(greedy(each, 5)) for each in prompts for _ in range(2)]
    assert [(choice.index, choice.text) for choice in reply.choices] == list(enumerate(texts))
    assert reply.usage.prompt_tokens == sum(map(len, prompts))


def test_echo_without_new_tokens_scores_the_prompt(server):
    text = "né</s>b"
    tokens = [BOS, *"né".encode(), EOS, 98]
    reply, rows = (
        server.complete(prompt=text, echo=True, max_tokens=0, logprobs=2, n=2),
        expected_logprobs(tokens),
    )
    assert (reply.usage.completion_tokens, len(reply.choices)) == (0, 2)
    for choice in reply.choices:
        found = choice.logprobs
        assert (choice.text, choice.finish_reason) == (text, "length")
        assert found.tokens == ["<s>", "n", "bytes:\\xc3", "bytes:\\xa9", "</s>", "b"]
        assert found.text_offset == [0, 0, 1, 1, 2, 6]
        assert found.token_logprobs[0] is found.top_logprobs[0] is None
        assert found.token_logprobs[1:] == pytest.approx(rows[range(5), tokens[1:]], abs=1e-4)
        assert [max(top.values()) for top in found.top_logprobs[1:]] == pytest.approx(
            rows[:5].max(1), abs=1e-4
        )


def test_a_streamed_echo_comes_first_and_offsets_run_on(server):
    given = {
        "prompt": "x" * 40,
        "echo": True,
        "logprobs": 0,
        "max_tokens": 3,
        "logit_bias": {"65": 100},
        "n": 2,
    }
    choices = [chunk.choices[0] for chunk in server.complete(**given, stream=True)]
    for index in (0, 1):
        own = [choice for choice in choices if choice.index == index]
        assert "".join(choice.text for choice in own) == "x" * 40 + "AAA"
        assert [at for choice in own for at in choice.logprobs.text_offset] == [0, *range(43)]


def test_sentencepiece_tokens_keep_their_spaces_and_bytes(tmp_path):
    import transformers

    vocabulary = {"<unk>": 0, "<s>": 1, "</s>": 2, "▁a": 3, "<0xE2>": 4, "é": 5}
    transformers.LlamaTokenizer(vocab=vocabulary, merges=[]).save_pretrained(tmp_path)
    speller = Tokenizer(tmp_path).spellings
    assert [speller[token].data for token in (3, 4, 5, 99)] == [b" a", b"\xe2", "é".encode(), b""]
    columns = Columns(speller, True)
    columns.add([1, 3, 3, 5], [None] * 4, "a aé")
    assert columns.take()["text_offset"] == [0, 0, 1, 3]


def test_vllms_fields_reach_the_sampler(server):
    fields = {"top_k": 9, "min_p": 0.01, "repetition_penalty": 1.5, "min_tokens": 4, "stop_token_ids": [7]}
    usual = {"temperature": 1.5, "seed": 3, "top_p": 0.9, "presence_penalty": 1, "frequency_penalty": -1}
    (result,) = text_llm().generate([97], tm.SamplingParams(**fields, **usual))
    extra = fields | IDS | {"add_special_tokens": False}
    (choice,) = server.complete(prompt="a", **usual, extra_body=extra).choices
    assert (choice.prompt_token_ids, choice.token_ids) == ([97], result.outputs[0].token_ids)


def test_prompt_logprobs_have_vllms_shape(server):
    (choice,) = server.complete(prompt="a", max_tokens=1, extra_body={"prompt_logprobs": 0}).choices
    row = expected_logprobs([BOS])[0]
    entry = {
        "logprob": pytest.approx(row[97], abs=1e-4),
        "rank": (row >= row[97]).sum(),
        "decoded_token": "a",
    }
    assert choice.prompt_logprobs == [None, {"97": entry}]


def test_a_stop_string_never_shows_in_a_stream(server):
    forced = {"structured_outputs": {"choice": ["one, two; three"]}}
    choices = [
        each.choices[0] for each in server.complete(prompt="a", stop="o; t", extra_body=forced, stream=True)
    ]
    assert "".join(choice.text for choice in choices) == "one, tw"
    assert (choices[-1].finish_reason, choices[-1].stop_reason) == ("stop", "o; t")


@pytest.mark.filterwarnings("ignore:Pydantic serializer")
def test_the_clients_parse_gets_its_schema(server):
    class Trip(pydantic.BaseModel):
        far: bool

    parse = server.client.chat.completions.parse
    message = parse(model="tiny", messages=HI, response_format=Trip, seed=1).choices[0].message
    assert isinstance(message.parsed, Trip)
    assert server.chat(messages=[*HI, message], max_tokens=1).choices
    (choice,) = server.chat(messages=HI, response_format={"type": "json_object"}, max_tokens=1).choices
    assert choice.message.content == "{"


@pytest.fixture(scope="module")
def thinker():
    """Room for a description of tools, and a template with Qwen 3's switch."""
    folder = scratch_folder("thinker")
    settings = {"vocab_size": 258, "eos_token_id": EOS, "max_position_embeddings": 512}
    make_reference("llama", settings).save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    (folder / "chat_template.jinja").write_text(
        "{{ tools | length if tools }}{{ mood }}{% for m in messages %}{{ m.role }}:{{ m.content }}"
        "{% for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}{% endfor %};{% endfor %}"
        "{% if enable_thinking %}<think>{% elif enable_thinking is false %}<think></think>{% endif %}"
    )
    with serving(tm.LLM(folder, **SIZES | {"max_model_len": 512})) as running:
        yield running


def prompt_of(server, **given):
    tokens = server.http.post("/tokenize", json={"messages": HI} | given).json()["tokens"]
    return server.http.post("/detokenize", json={"tokens": tokens}).json()["prompt"]


def test_a_required_call_comes_whole_and_streamed_and_can_be_answered(thinker):
    given = {"model": "tiny", "messages": HI, "tools": TOOLS, "tool_choice": "required", "temperature": 0}
    given |= {"parallel_tool_calls": False, "reasoning_effort": "none"}
    (choice,) = checked(ChatCompletion, thinker.chat(**given)).choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content, call.function.name) == ("tool_calls", None, "go")
    assert json.loads(call.function.arguments) in ({"to": "Oslo"}, {"to": "Rome"})
    with thinker.client.chat.completions.stream(**given) as stream:
        (again,) = stream.get_final_completion().choices
    assert again.finish_reason == "tool_calls"
    assert [each.function.arguments for each in again.message.tool_calls] == [call.function.arguments]
    later = [*HI, again.message, {"role": "tool", "tool_call_id": call.id, "content": "done"}]
    prompt = bytes(thinker.chat(messages=later, max_tokens=1, extra_body=IDS).prompt_token_ids)
    assert re.search(rb'"arguments": \{"to": "(Oslo|Rome)"\}\};tool:done;$', prompt)


def test_thinking_goes_to_reasoning_content(thinker):
    given = {"messages": HI, "reasoning_effort": "high", "max_tokens": 3, "logit_bias": {"65": 100}}
    message = thinker.chat(**given).choices[0].message
    assert (message.reasoning_content, message.content) == ("AAA", "")
    deltas = [chunk.choices[0].delta for chunk in thinker.chat(**given, stream=True)]
    assert "".join(getattr(delta, "reasoning_content", "") for delta in deltas) == "AAA"


def test_template_options_reach_the_prompt(thinker):
    assert prompt_of(thinker, reasoning_effort="none") == "user:Hi;<think></think>"
    assert prompt_of(thinker, tools=TOOLS, chat_template_kwargs={"mood": "!"}) == "1!user:Hi;"
    parts = [{"role": "developer", "content": [{"type": "text", "text": "Be"}]}]
    assert prompt_of(thinker, messages=parts, continue_final_message=True) == "system:Be"


def test_gpt_oss_takes_levels_of_effort(published, tmp_path):
    byte_tokenizer().save_pretrained(tmp_path)
    (tmp_path / "chat_template.jinja").write_text(
        (published / "openai--gpt-oss-20b/chat_template.jinja").read_text()
    )
    with serving(tm.LLM(text_checkpoint(), tokenizer=tmp_path, **SIZES)) as server:
        assert "Reasoning: low" in prompt_of(server, reasoning_effort="low")
        assert "low, medium" in refusal(
            server.http.post("/tokenize", json={"messages": HI, "reasoning_effort": "max"})
        )


def test_tokenize_and_detokenize(server):
    found = server.http.post("/tokenize", json={"prompt": "hé", "return_token_strs": True}).json()
    tokens = {"tokens": [BOS, 104, 195, 169], "token_strs": ["<s>", "h", "Ã", "©"]}
    assert found == tokens | {"count": 4, "max_model_len": 128}
    assert prompt_of(server) == "<s>user:Hi;assistant:"
    assert server.http.post("/detokenize", json={"tokens": []}).json() == {"prompt": ""}


def test_models_are_listed_found_and_required_to_exist(server):
    assert [checked(Model, model).id for model in server.client.models.list()] == ["tiny", "org/tiny"]
    assert server.client.models.retrieve("org/tiny").max_model_len == 128
    assert server.complete(prompt="a", model="org/tiny").model == "org/tiny"
    for call in (lambda: server.client.models.retrieve("x"), lambda: server.complete(prompt="a", model="x")):
        with pytest.raises(openai.NotFoundError) as caught:
            call()
        assert caught.value.code == "model_not_found"


def test_metrics_count_what_happened(server):
    names = ["prompt_tokens_total", "cached_tokens_total", "generated_tokens_total"]
    names += [
        "time_to_first_token_seconds_count",
        "time_between_tokens_seconds_count",
        "request_seconds_count",
    ]
    before = list(map(server.metric, names))
    for _ in range(2):
        server.complete(prompt="Never seen", max_tokens=5, extra_body={"ignore_eos": True})
    assert [server.metric(name) - old for name, old in zip(names, before, strict=True)] == [
        22,
        8,
        10,
        2,
        8,
        2,
    ]
    assert server.metric("total_pages") == 128 and server.metric("responses_total", status="200") > 2


def test_a_model_without_a_tokenizer_takes_token_ids(tmp_path):
    text_reference().save_pretrained(tmp_path)
    with serving(tm.LLM(tmp_path, **SIZES)) as server:
        (choice,) = server.complete(prompt=[5], max_tokens=2, logprobs=0, echo=True).choices
        assert choice.logprobs.tokens == [f"token_id:{token}" for token in (5, *greedy([5], 2))]
        assert "no tokenizer" in refusal(server.http.post("/v1/chat/completions", json={"messages": HI}))
