"""The scheduler with recurrent layers, against a model whose states remember which tokens made them."""

import random
from collections import Counter

import pytest

from tests.engine.handmade import submission
from tests.engine.scheduling.test_scheduler import STORES, Simulation, next_token
from tpu_models.cache import CacheSpec, Full, Sliding
from tpu_models.engine.requests.adapter import Adapter
from tpu_models.engine.scheduling.pages import Layout
from tpu_models.engine.scheduling.scheduler import Scheduler
from tpu_models.engine.scheduling.states import StateTables


class Recurrent(Simulation):
    def __init__(
        self, reaches, pages, size, slots, budget, length, states, caching=True, lookahead=0, **mode
    ):
        super().__init__(reaches, pages, size, slots, budget, length, caching, **mode)
        self.pages = StateTables(self.layout, pages, size, slots, length, caching, lookahead, states=states)
        self.scheduler = Scheduler(
            self.pages, Counter(), max_sequences=slots, max_tokens=budget, max_adapters=2
        )
        self.contents, self.lookahead = {}, lookahead
        schedule = self.scheduler.schedule
        self.scheduler.schedule = lambda: self.recur(schedule())

    def recur(self, plan):
        """Sequences run side by side, so none may write what another reads or writes."""
        sources = Counter(source for source, _ in plan.states)
        written = [state for _, kept in plan.states for _, state in kept]
        assert len(set(written)) == len(written) and all(0 < n <= self.pages.states.count for n in written)
        for (request, start, end), (source, kept) in zip(plan.work, plan.states, strict=True):
            tokens = [*request.tokens, *(request.drafts or [self.latest.get(request.slot)])]
            kind = request.submission.adapter
            assert not start or self.contents[source] == (kind, tokens[:start])
            assert kept[-1][0] == end and kept[0][0] > start
            for length, state in kept:
                assert sources[state] == (state == source)
                self.contents[state] = (kind, tokens[:length])
        return plan

    def answer(self, prompt, tokens):
        request = self.add(prompt, max_tokens=tokens)
        self.finish()
        return request


@pytest.mark.parametrize("seed", range(200))
def test_any_traffic_goes_on_from_the_state_of_its_own_prefix_and_returns_every_state(seed):
    rng = random.Random(seed)
    reaches = rng.choices([Full(), Sliding(rng.randint(1, 9))], k=rng.randint(1, 2))
    size, budget, length = rng.randint(1, 5), rng.randint(1, 20), 40
    mode = {"overlap": True} if seed >= 140 else {"drafts": seed % 4}
    lookahead = mode.get("drafts", 0) * (seed % 8 > 3)
    layout = Layout.of([CacheSpec(STORES, reach) for reach in reaches])
    pages = layout.max_pages(length, size, budget + lookahead) + rng.choice([0, 3, 50])
    slots, states = rng.randint(1, min(5, budget)), rng.choice([2, 3, 6, 12, 60])
    world = Recurrent(
        reaches, pages, size, slots, budget, length, states, rng.random() < 0.8, lookahead, **mode
    )
    adapters = [None, *(Adapter({}, bytes([n]) * 32) for n in range(1, 3) if seed % 3 == 0)]
    stems, requests = [rng.choices(range(3), k=30) for _ in range(2)], []
    for _ in range(14):
        stem = rng.choice([*stems, *(request.tokens for request in requests[-2:])])
        prompt = stem[: rng.randint(0, 30)] + rng.choices(range(3), k=rng.randint(1, 4))
        ends = {"max_tokens": rng.randint(1, 20), "stop_token_ids": [0] * (rng.random() < 0.3)}
        requests += world.add_all(
            submission(prompt, length, rng.choice(adapters), n=rng.choice([1, 4]), **ends)
        )
        for _ in range(rng.randint(0, 12)):
            if world.scheduler.running or world.scheduler.waiting:
                world.step()
        if rng.random() < 0.15:
            world.scheduler.remove(requests.pop(rng.randrange(len(requests))))
    world.finish()
    for request in requests:
        assert request.completion.finish_reason
        for position in range(request.prompt_length, len(request.tokens)):
            assert request.tokens[position] == next_token(request.tokens[:position])
    assert world.pages.pool.used == world.pages.states.used == 0


@pytest.mark.parametrize(
    "mode", [{}, {"overlap": True}, {"drafts": 3}, {"drafts": 3, "lookahead": 3}], ids=str
)
@pytest.mark.parametrize("size", [16, 64])
def test_a_second_turn_finds_the_first_but_for_64_tokens_or_a_page(size, mode):
    rng = random.Random(0)
    for length in range(128, 128 + size, 3):
        world = Recurrent([Full()], 100, size, 2, 100, 600, 12, **mode)
        first = world.answer(rng.choices(range(3), k=length), 150)
        assert world.answer([*first.tokens, 0, 1], 1).completion.cached_tokens >= len(first.tokens) - 64 - 1
        # A template that drops the thinking parts from the first turn shortly before its prompt's end.
        rewritten = world.answer([*first.tokens[: length - 4], 7, 7], 1)
        assert rewritten.completion.cached_tokens >= length - 4 - max(size, 32)


def test_a_long_answer_does_not_push_out_the_snapshots_of_others():
    world = Recurrent([Full()], 400, 4, 1, 64, 600, 10)
    other = world.answer([2] * 33, 1)
    world.answer([1, 0], 400)
    assert world.answer(other.tokens, 1).completion.cached_tokens == 32


def test_a_shared_prefix_is_computed_twice_at_most_and_a_prompt_once_for_all_its_completions():
    world = Recurrent([Full()], 400, 4, 8, 512, 200, 48)
    requests = world.add_all(*(submission([1] * 32 + [n] * 40, max_tokens=1) for n in range(2, 7)))
    world.finish()
    assert [request.completion.cached_tokens for request in requests] == [0, 0, 32, 32, 32]
    requests = world.add_all(submission([0] * 42, n=3, max_tokens=2))
    world.finish()
    assert [request.completion.cached_tokens for request in requests] == [0, 40, 40]
