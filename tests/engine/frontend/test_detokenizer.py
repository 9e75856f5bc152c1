import random

import pytest

from tests.engine.handmade import submission
from tpu_models.engine.frontend.detokenizer import Detokenizer, Pieces
from tpu_models.engine.requests.completion import Completion

ALPHABET = "ab é中🙂"


def cut(text, rng):
    """Tokens here are byte strings, cut anywhere."""
    data, tokens = text.encode(), []
    while data:
        size = rng.randint(1, 4)
        tokens, data = [*tokens, data[:size]], data[size:]
    return tokens


def decode(tokens):
    return b"".join(tokens).decode(errors="replace")


@pytest.mark.parametrize("seed", range(200))
def test_a_stream_is_the_text_up_to_the_stop_string_in_whole_characters(seed):
    rng = random.Random(seed)
    text, stop = ("".join(rng.choices(ALPHABET, k=size)) for size in (30, rng.randint(1, 3)))
    tokens = cut(text, rng)
    detokenizer = Detokenizer(Pieces(decode) if seed % 2 else decode, [b"h"], [stop])
    request = Completion(submission([0], stop=stop, max_tokens=len(tokens)), text=detokenizer)
    streamed, expected = "", text.split(stop)[0]
    for token in tokens:
        if request.finish_reason is None:
            request.append(token)
            streamed += request.take_output().text
            assert expected.startswith(streamed)
    assert streamed == expected
    assert (request.finish_reason, request.stop_reason) == (
        ("stop", stop) if stop in text else ("length", None)
    )


@pytest.mark.parametrize("seed", range(300))
def test_a_stop_string_sees_hidden_tokens_and_the_text_does_not_show_them(seed):
    rng = random.Random(seed)
    tokens = rng.choices([b"a", b"b", b"ab", b"<s>"], k=12)
    stop = rng.choice(["<s>", "a<s>", "<s>b", "b<s><s>a", "<s", "a<s>ab", "s>", "bab"])

    def visible(tokens):
        return decode(tokens).replace("<s>", "")

    detokenizer = Detokenizer(Pieces(visible) if seed % 2 else visible, (), [stop], False, {b"<s>": "<s>"})
    completion = Completion(submission([0], stop=stop, max_tokens=12), text=detokenizer)
    streamed = ""
    while completion.finish_reason is None:
        completion.append(tokens[len(completion.token_ids)])
        streamed += completion.take_output().text
    searched = decode(tokens) if "<" in stop else visible(tokens)
    assert streamed == searched.split(stop)[0].replace("<s>", "")
    assert completion.stop_reason == (stop if stop in searched else None)


def test_a_leading_space_survives_a_decoder_that_strips_it():
    detokenizer = Detokenizer(lambda tokens: "".join(tokens).removeprefix(" "), [" It", " is"])
    for token in (" in", "", " Par", "is"):
        detokenizer.add([token])
    assert detokenizer.text == " in Paris"
