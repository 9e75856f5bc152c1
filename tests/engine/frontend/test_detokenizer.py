import random

import pytest

from tpu_models.engine.frontend.detokenizer import Detokenizer, Pieces
from tpu_models.engine.requests.params import SamplingParams
from tpu_models.engine.requests.request import Request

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
    prompt, tokens = cut("hé中", rng), cut(text, rng)
    params = SamplingParams(stop=stop, max_tokens=len(tokens))
    detokenizer = Detokenizer(Pieces(decode) if seed % 2 else decode, prompt, params.stop)
    request = Request(prompt, params, max_length=999, detokenizer=detokenizer)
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


def test_a_prompt_that_ends_inside_a_character_stays_out_of_the_output():
    detokenizer = Detokenizer(decode, [b"x", b"ok\xe4\xb8"])
    detokenizer.add([b"\xad", b"yes"], final=True)
    assert detokenizer.text == b"\xadyes".decode(errors="replace")


def test_a_leading_space_survives_a_decoder_that_strips_it():
    detokenizer = Detokenizer(lambda tokens: "".join(tokens).removeprefix(" "), [" It", " is"])
    for token in (" in", "", " Par", "is"):
        detokenizer.add([token])
    assert detokenizer.text == " in Paris"
