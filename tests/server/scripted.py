"""A server whose model says what a test tells it to, a token each step, and which shows its prompts."""

import contextlib
import json
from dataclasses import replace
from unittest import mock

import numpy as np

from tests import replies
from tests.server.servers import serving
from tests.texts import EOS

CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Trondheim by the sea"}}\n</tool_call>'
ARGUMENTS = {"city": "Trondheim by the sea"}
EVERYTHING = f"<think>Is it cold?</think>\n\nLet me look.\n{CALL}\n{CALL}"


class Script:
    """A constraint that allows only the next token of a text."""

    def __init__(self, text):
        self.left = [*replies.tokens_of(text), EOS]

    def allowed(self, drafts):
        words = np.zeros(-(-replies.VOCAB_SIZE // 32), np.uint32)
        words[self.left[0] // 32] = 1 << self.left[0] % 32
        return words

    def take(self, token):
        self.left.pop(0)
        return False


@contextlib.contextmanager
def scripted(**options):
    """`server.says` is the next answer, or None to let the model speak. `server.prompts` has what it read."""
    llm = replies.engine("qwen")

    def open_completions(submission):
        server.prompts.append(submission.text)
        if server.says is None:
            return llm.frontend.open_completions(submission)
        (completion,) = llm.frontend.open_completions(replace(submission, grammar=None))
        completion.constraint = Script(server.says)
        return [completion]

    with (
        serving(llm, **options) as server,
        mock.patch.object(llm.engine, "_open_completions", open_completions),
    ):
        server.prompts = []
        server.says = None
        yield server


def events_of(response):
    """Of a stream in which each event's name is its `type`."""
    assert response.status_code == 200, response.text
    events = []
    for text in response.text.removesuffix("\n\n").split("\n\n"):
        name, data = text.split("\n")
        events.append(json.loads(data.removeprefix("data: ")))
        assert name == f"event: {events[-1]['type']}"
    return events
