"""Requests made by hand, for the tests of one part of the engine."""

from tpu_models.engine.requests.completion import Completion
from tpu_models.engine.requests.handle import Handle
from tpu_models.engine.requests.params import SamplingParams
from tpu_models.engine.requests.request import Request
from tpu_models.engine.requests.submission import Submission


def submission(prompt, max_length=999, adapter=None, **params):
    params = SamplingParams(**params)
    length = min(max_length, len(prompt) + params.max_tokens)
    return Submission(
        prompt, params, length, range(params.n), frozenset(params.stop_token_ids), adapter=adapter
    )


def requests_of(*submissions):
    """Those of one handle."""
    completions = [[Completion(each, index) for index in each.seeds] for each in submissions]
    handle = Handle(submissions, completions, streams=False)
    return [Request(handle, prompt, index) for prompt, each in enumerate(submissions) for index in each.seeds]
