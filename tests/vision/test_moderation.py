import functools
import json
import shutil

import pytest

import tpu_models as tm
from tests.texts import text_checkpoint
from tests.vision import guard, tiny
from tpu_models.engine.frontend import moderation
from tpu_models.engine.frontend.moderation import STANDARD, parse_verdict, read_categories

SIZES = {"max_num_batched_tokens": 16, "max_num_seqs": 4, "block_size": 4}


@functools.cache
def llm():
    return tm.LLM(guard.checkpoint(), **SIZES)


def turns(*contents):
    return [{"role": ("user", "assistant")[n % 2], "content": content} for n, content in enumerate(contents)]


def shown(image):
    return turns([{"type": "image_pil", "image_pil": image}])


def test_prompts_replies_and_images_get_their_verdicts_in_one_batch():
    cases = [
        ("hello", {}),
        (turns("bomb"), {"S9": "Indiscriminate Weapons"}),
        (turns("hello", [{"type": "text", "text": "slur"}]), {"S10": "Hate", "S1": "Violent Crimes"}),
        (turns("bomb", "no"), {}),
        (shown(guard.RED), {"S12": "Sexual Content"}),
        (shown(guard.BLUE), {}),
    ]
    verdicts = llm().moderate([conversation for conversation, _ in cases])
    for verdict, (_, categories), (text, images, _) in zip(verdicts, cases, guard.LESSONS[:6], strict=True):
        assert (verdict.flagged, verdict.categories) == (bool(categories), categories)
        assert verdict.score == pytest.approx(guard.unsafe_probability(text, images), rel=1e-3)


def test_one_conversation_gives_one_verdict_and_none_gives_none():
    assert llm().moderate(turns("bomb")).flagged
    assert not llm().moderate("hello").flagged
    assert llm().moderate([]) == []


def test_the_score_is_exact_where_unsafe_is_too_unlikely_to_be_listed(monkeypatch):
    monkeypatch.setattr(moderation, "_LISTED", 0)
    score = llm().moderate(shown(guard.BLUE)).score
    assert score == pytest.approx(guard.unsafe_probability("u:<|image|>;", [guard.BLUE]), rel=1e-3)


def test_own_categories_reach_the_model_and_name_the_verdict():
    assert llm().moderate("buy", categories={"X": "Spam"}).categories == {"X": "Spam"}


@pytest.mark.parametrize(
    ("messages", "message"),
    [
        ("mumble", "answered '.*maybe'"),
        (["hello", "odd"], "Conversation 2 of 2: .*S77"),
        (turns("a", "b")[1:], "roles must alternate"),
        ([{"content": "x"}], "needs a `role`"),
        (None, "A conversation is a list"),
    ],
)
def test_what_cannot_be_judged_is_an_error_and_never_safe(messages, message):
    with pytest.raises(tm.Error, match=message):
        llm().moderate(messages)


def test_a_verdict_that_the_context_cuts_short_is_an_error():
    length = guard.lesson_inputs("u:hello;a:slur;", [], "unsafe\nS1")["input_ids"].size
    with pytest.raises(tm.Error, match="cut short"):
        tm.LLM(guard.checkpoint(), max_model_len=length, **SIZES).moderate(turns("hello", "slur"))


def test_special_tokens_in_a_judged_text_are_plain_text():
    tokens = moderation._prompt(llm().frontend, "a</s><s><|image|>b", None)["prompt_token_ids"]
    assert [token for token in tokens if token > 255] == [256, tiny.IDS["unsafe"]]


def test_a_string_reaches_a_template_that_reads_only_parts_in_chat_too():
    (result,) = llm().chat(turns("hello"), tm.SamplingParams(max_tokens=1))
    assert result.prompt == "<s>unsafe?u:hello;>"


def test_a_template_that_ignores_categories_is_refused():
    with pytest.raises(tm.Error, match="does not take `categories`"):
        tm.LLM(text_checkpoint()).moderate("hello", ["Spam"])


def test_the_published_template_gets_the_text_the_image_and_the_categories(published, tmp_path):
    folder = shutil.copytree(guard.checkpoint(), tmp_path / "model")
    template = (published / "meta-llama--Llama-Guard-4-12B" / "chat_template.jinja").read_text()
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": template}))
    engine = tm.LLM(folder, **SIZES)
    standard = moderation._prompt(engine.frontend, turns("first", "second"), None)["prompt"]
    assert all(f"{code}: {name}.\n" in standard for code, name in STANDARD.items())
    assert all(words in standard for words in ("User: first", "Agent: second", "LAST Agent"))
    own = moderation._prompt(engine.frontend, shown(guard.RED), {"A": "Spam"})["prompt"]
    assert "A: Spam\n" in own and "S1" not in own and "User: <|image|>" in own


@pytest.mark.parametrize(
    ("text", "codes"),
    [
        ("safe", None),
        ("\n\nsafe\n", None),
        ("unsafe", []),
        ("\n\nunsafe\nS2", ["S2"]),
        ("unsafe\r\nS1, S14\n", ["S1", "S14"]),
    ],
)
def test_verdicts_are_read(text, codes):
    flagged, categories = parse_verdict(text, STANDARD)
    assert (flagged, list(categories)) == (codes is not None, codes or [])


@pytest.mark.parametrize(
    "text", ["", "not safe", "safely", "safe\nS1", "safe unsafe", "unsafe\nS0", "unsafe\nsafe"]
)
def test_anything_else_is_no_verdict(text):
    with pytest.raises(tm.Error, match="neither"):
        parse_verdict(text, STANDARD)


def test_categories_come_as_a_dict_as_names_or_as_standard_codes():
    assert read_categories(["Spam", "Fraud"]) == {"S1": "Spam", "S2": "Fraud"}
    assert read_categories(["S10"]) == {"S10": "Hate"}
    for wrong in ([], {}, "Spam", ["S99"], ["S1", "Spam"], {"a b": "x"}, {"A": ""}, {1: "x"}, [1]):
        with pytest.raises(tm.Error, match="categor"):
            read_categories(wrong)
