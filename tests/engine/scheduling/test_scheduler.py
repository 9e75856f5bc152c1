"""The scheduler and the pages, against a model whose pages remember which prefix wrote each slot."""

import random
from collections import Counter

import pytest

from tpu_models.cache import KV, CacheSpec, Chunked, Full, Sliding
from tpu_models.engine.requests.adapter import Adapter
from tpu_models.engine.requests.params import SamplingParams
from tpu_models.engine.requests.request import Request
from tpu_models.engine.scheduling.pages import Layout, PagePool, PageTables
from tpu_models.engine.scheduling.scheduler import Scheduler, StepResult
from weight_mapping.errors import Error

STORES = KV(1, 2)


def next_token(prefix):
    return hash(tuple(prefix)) % 3


def visible(reach, position):
    if isinstance(reach, Sliding):
        return range(max(0, position - reach.size + 1), position + 1)
    return range(position - position % reach.size if isinstance(reach, Chunked) else 0, position + 1)


class Simulation:
    """With `overlap`, a step's tokens reach the scheduler only after it has planned the next."""

    def __init__(self, reaches, pages, size, slots, budget, length, caching=True, drafts=0, overlap=False):
        self.layout, self.size, self.memory = Layout.of([CacheSpec(STORES, r) for r in reaches]), size, {}
        self.pages = PageTables(self.layout, pages, size, slots, length, caching)
        self.scheduler, self.length = Scheduler(self.pages, slots, budget, Counter(), 2), length
        self.computed, self.drafts, self.rng = 0, drafts, random.Random(0)
        self.overlap, self.uncommitted, self.latest = overlap, None, {}

    def add(self, prompt, adapter=None, **params):
        request = Request(prompt, SamplingParams(**params), max_length=self.length)
        request.adapter = adapter
        self.scheduler.add(request)
        return request

    def step(self, check=True):
        plan, result = self.scheduler.schedule(), StepResult()
        assert plan.size <= self.scheduler.max_tokens and (plan.size or self.uncommitted)
        assert len({request.adapter for request, _, _ in plan.work} - {None}) <= 2
        self.computed += plan.size
        for request, start, end in plan.work if check else ():
            self.attend(plan.tables[:, request.slot], request, start, end)
        self.commit()
        for request, _, end in plan.work:
            if end >= len(request.tokens) and request.slot >= 0:
                self.verify(request, end - len(request.tokens), result)
        self.scheduler.advance(plan)
        self.uncommitted = (plan, result) if plan.work else None
        if not self.overlap:
            self.commit()

    def commit(self):
        if self.uncommitted:
            self.scheduler.commit(*self.uncommitted)
        self.uncommitted = None

    def verify(self, request, drafted, result):
        sampled, request.drafts = [], request.drafts[:drafted]
        while len(sampled) <= drafted and sampled == request.drafts[: len(sampled)]:
            sampled.append(next_token(request.tokens + sampled))
        result.tokens[request], self.latest[request.slot] = sampled, sampled[-1]
        result.drafts[request] = self.rng.choices(range(3), k=self.rng.randint(0, self.drafts))

    def attend(self, tables, request, start, end):
        tokens = [*request.tokens, *(request.drafts or [self.latest.get(request.slot)])]
        kind = request.adapter
        for group, (spec, table) in enumerate(zip(self.layout.groups, tables, strict=True)):
            for position in range(start, end):
                self.memory[table[position // self.size], position % self.size] = (
                    (group, kind),
                    tokens[: position + 1],
                )
            seen = range(visible(spec.reach, start).start, end)
            for position in seen:
                held = self.memory[table[position // self.size], position % self.size]
                assert held == ((group, kind), tokens[: position + 1])
            assert table.nonzero()[0].min() == seen[0] // self.size
            assert table.nonzero()[0].max() <= (end - 1 + self.drafts) // self.size

    def finish(self, check=True):
        while self.scheduler.running or self.scheduler.waiting:
            self.step(check)


@pytest.mark.parametrize("seed", range(250))
def test_any_traffic_reads_its_own_prefix_and_returns_every_page(seed):
    rng = random.Random(seed)
    kinds = [Full(), Sliding(rng.randint(1, 9)), Chunked(rng.randint(1, 9))]
    reaches = rng.choices(kinds, k=rng.randint(1, 4))
    size, budget, length = rng.randint(1, 5), rng.randint(1, 20), 40
    least = Layout.of([CacheSpec(STORES, reach) for reach in reaches]).most_pages(length, size, budget)
    pages = least + rng.choice([0, 0, 3, 50])
    slots, mode = rng.randint(1, min(5, budget)), {"overlap": True} if seed >= 150 else {"drafts": seed % 4}
    world = Simulation(reaches, pages, size, slots, budget, length, rng.random() < 0.8, **mode)
    adapters = [None, *(Adapter({}, bytes([n]) * 32) for n in range(1, 4) if seed % 3 == 0)]
    stems, requests = [rng.choices(range(3), k=30) for _ in range(2)], []
    for _ in range(14):
        prompt = rng.choice(stems)[: rng.randint(0, 30)] + rng.choices(range(3), k=rng.randint(1, 4))
        ends = {"max_tokens": rng.randint(1, 20), "stop_token_ids": [0] * (rng.random() < 0.3)}
        requests.append(world.add(prompt, rng.choice(adapters), **ends))
        for _ in range(rng.randint(0, 6)):
            if world.scheduler.running or world.scheduler.waiting:
                world.step()
        if rng.random() < 0.15:
            world.scheduler.remove(requests.pop(rng.randrange(len(requests))))
    world.finish()
    for request in requests:
        *before, last = request.tokens[request.prompt_length :]
        longest = min(length, request.prompt_length + request.params.max_tokens)
        assert not request.end_tokens & set(before) and len(request.tokens) <= longest
        assert last in request.end_tokens or len(request.tokens) == longest
        for position in range(request.prompt_length, len(request.tokens)):
            assert request.tokens[position] == next_token(request.tokens[:position])
    assert world.pages.pool.used == 0 and not world.pages.tables.any()


def test_prompts_of_one_batch_compute_their_shared_prefix_once():
    world = Simulation([Full()], 100, 4, 8, 512, 64)
    requests = [world.add([1] * 32 + [n], max_tokens=1) for n in range(5)]
    world.finish()
    assert [request.cached for request in requests] == [0, 32, 32, 32, 32] and world.computed == 32 + 5


def test_a_prefix_hits_after_its_early_window_pages_were_evicted():
    world = Simulation([Full(), Sliding(4)], 13, 4, 1, 4, 40)
    prompt = random.Random(0).choices(range(3), k=33)
    world.add(prompt, max_tokens=1)
    world.finish()
    again = world.add(prompt, max_tokens=3)
    world.finish()
    assert again.cached == 32


def test_gpt_oss_decodes_at_8192_tokens_in_55_percent_of_the_pages():
    world = Simulation([Sliding(128), Full()] * 12, 2000, 16, 1, 512, 9000)
    request = world.add(list(range(8190)), max_tokens=10)
    while len(request.tokens) < 8193:
        world.step(check=False)
    assert world.pages.pool.used <= world.pages.pool.peak <= 0.55 * (2 * 8192 / 16)


def test_the_pool_reuses_pages_before_it_touches_new_ones_and_evicts_the_oldest_last():
    pool = PagePool(3)
    first, second = pool.take(), pool.take()
    pool.release(first)
    assert pool.take() == first
    for page, key in ((first, "old"), (second, "new")):
        pool.publish(page, key)
        pool.release(page)
    assert [pool.take(), pool.take()] == [3, first]
    assert (pool.find("old"), pool.find("new")) == (None, second)


def test_a_request_that_fails_after_a_refused_draft_publishes_no_page_with_that_draft():
    class Failing:
        def take(self, token):
            raise Error("A dead end.")

    world = Simulation([Full()], 20, 4, 1, 8, 40, drafts=1)
    request = world.add([0, 1], max_tokens=9)
    world.step()
    request.constraint, request.drafts = Failing(), [(next_token(request.tokens) + 1) % 3]
    world.step()
    assert request.error and len(request.tokens) == 4
    again = world.add([*request.tokens, 0], max_tokens=1)
    world.finish()
    assert again.cached == 0
