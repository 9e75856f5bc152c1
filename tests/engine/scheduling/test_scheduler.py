"""The scheduler and the pages, against a model whose pages remember which prefix wrote each slot."""

import random
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from tests.engine.handmade import requests_of, submission
from tpu_models.cache import KV, CacheSpec, Chunked, Full, Sliding
from tpu_models.engine.requests.adapter import Adapter
from tpu_models.engine.requests.attachments import Attachments, Piece
from tpu_models.engine.scheduling.pages import Layout, PagePool, PageTables
from tpu_models.engine.scheduling.plans import StepResult
from tpu_models.engine.scheduling.scheduler import Scheduler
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

    lookahead = 0

    def __init__(
        self, reaches, pages, size, slots, budget, length, caching=True, drafts=0, overlap=False, shared=None
    ):
        self.layout, self.size, self.memory = Layout.of([CacheSpec(STORES, r) for r in reaches]), size, {}
        self.pages = PageTables(self.layout, pages, size, slots, length, caching)
        self.scheduler = Scheduler(
            self.pages,
            Counter(),
            max_sequences=slots,
            max_tokens=budget,
            max_adapters=2,
            shared_prompt_tokens=shared,
        )
        self.length, self.tables = length, np.zeros_like(self.pages.tables)
        self.computed, self.drafts, self.rng = 0, drafts, random.Random(0)
        self.overlap, self.uncommitted, self.latest = overlap, None, {}

    def add(self, prompt, adapter=None, **params):
        return self.add_all(submission(prompt, self.length, adapter, **params))[0]

    def add_all(self, *submissions):
        requests = requests_of(*submissions)
        for request in requests:
            self.scheduler.add(request)
        return requests

    def step(self, check=True):
        plan, result = self.scheduler.schedule(), StepResult()
        assert plan.size <= self.scheduler.max_tokens and (plan.size or self.uncommitted)
        assert len({request.submission.adapter for request, _, _ in plan.work} - {None}) <= 2
        self.computed += plan.size
        if plan.table_changes:
            np.put(self.tables, *plan.table_changes)
        assert not plan.work or (self.tables == self.pages.tables).all()
        for request, start, end in plan.work if check else ():
            self.attend(self.tables[:, request.slot], request, start, end)
        self.commit()
        self.scheduler.settle_drafts(plan, {})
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
        sampled = []
        while len(sampled) <= drafted and sampled == request.drafts[: len(sampled)]:
            sampled.append(next_token(request.tokens + sampled))
        result.tokens[request], self.latest[request.slot] = sampled, sampled[-1]
        result.drafts[request] = self.rng.choices(range(3), k=self.rng.randint(0, self.drafts))

    def attend(self, tables, request, start, end):
        tokens = [*request.tokens, *(request.drafts or [self.latest.get(request.slot)])]
        kind = request.submission.adapter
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
            assert table.nonzero()[0].max() <= (end - 1 + self.drafts + self.lookahead) // self.size

    def finish(self, check=True):
        while self.scheduler.running or self.scheduler.waiting:
            self.step(check)


@pytest.mark.parametrize("seed", range(250))
def test_any_traffic_reads_its_own_prefix_and_returns_every_page(seed):
    rng = random.Random(seed)
    kinds = [Full(), Sliding(rng.randint(1, 9)), Chunked(rng.randint(1, 9))]
    reaches = rng.choices(kinds, k=rng.randint(1, 4))
    size, budget, length = rng.randint(1, 5), rng.randint(1, 20), 40
    least = Layout.of([CacheSpec(STORES, reach) for reach in reaches]).max_pages(length, size, budget)
    pages = least + rng.choice([0, 0, 3, 50])
    slots, mode = rng.randint(1, min(5, budget)), {"overlap": True} if seed >= 150 else {"drafts": seed % 4}
    world = Simulation(
        reaches, pages, size, slots, budget, length, rng.random() < 0.8, shared=rng.choice([None, 3]), **mode
    )
    adapters = [None, *(Adapter({}, bytes([n]) * 32) for n in range(1, 4) if seed % 3 == 0)]
    stems, requests = [rng.choices(range(3), k=30) for _ in range(2)], []
    for _ in range(14):
        prompt = rng.choice(stems)[: rng.randint(0, 30)] + rng.choices(range(3), k=rng.randint(1, 4))
        ends = {"max_tokens": rng.randint(1, 20), "stop_token_ids": [0] * (rng.random() < 0.3)}
        requests += world.add_all(
            submission(prompt, length, rng.choice(adapters), n=rng.choice([1, 1, 4]), **ends)
        )
        for _ in range(rng.randint(0, 6)):
            if world.scheduler.running or world.scheduler.waiting:
                world.step()
        if rng.random() < 0.15:
            world.scheduler.remove(requests.pop(rng.randrange(len(requests))))
    world.finish()
    for request in requests:
        *before, last = request.tokens[request.prompt_length :]
        longest = min(length, request.prompt_length + request.params.max_tokens)
        assert not request.submission.end_tokens & set(before) and len(request.tokens) <= longest
        assert last in request.submission.end_tokens or len(request.tokens) == longest
        for position in range(request.prompt_length, len(request.tokens)):
            assert request.tokens[position] == next_token(request.tokens[:position])
    assert world.pages.pool.used == 0 and not world.pages.tables.any()


def test_prompts_of_one_batch_compute_their_shared_prefix_once():
    world = Simulation([Full()], 100, 4, 8, 512, 64)
    requests = world.add_all(*(submission([1] * 32 + [n], max_tokens=1) for n in range(5)))
    world.finish()
    assert [request.completion.cached_tokens for request in requests] == [
        0,
        32,
        32,
        32,
        32,
    ] and world.computed == 32 + 5


def test_a_prefix_hits_after_its_early_window_pages_were_evicted():
    world = Simulation([Full(), Sliding(4)], 13, 4, 1, 4, 40)
    prompt = random.Random(0).choices(range(3), k=33)
    world.add(prompt, max_tokens=1)
    world.finish()
    again = world.add(prompt, max_tokens=3)
    world.finish()
    assert again.completion.cached_tokens == 32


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
    request.completion.constraint, request.drafts = Failing(), [(next_token(request.tokens) + 1) % 3]
    world.step()
    assert request.completion.error and len(request.tokens) == 4
    again = world.add([*request.tokens, 0], max_tokens=1)
    world.finish()
    assert again.completion.cached_tokens == 0


@pytest.mark.parametrize("overlap", [False, True])
def test_a_call_that_fills_every_slot_gives_one_up_at_once(overlap):
    world = Simulation([Full()], 200, 4, 4, 16, 64, overlap=overlap)
    greedy = world.add_all(submission([0, 1], n=9, max_tokens=40))
    for _ in range(3):
        world.step()
    small = world.add([2, 2], max_tokens=3)
    for _ in range(4):
        world.step()
    assert small.completion.finish_reason == "length" and world.scheduler.counts["preemptions"] == 1
    world.finish()
    assert {request.generated for request in greedy} == {40}


def test_a_short_prompt_passes_a_long_one_in_steps_of_the_shared_size():
    world = Simulation([Full()], 400, 4, 4, 64, 600, shared=16)
    long = world.add([0] * 500)
    world.step()
    second_long, small = world.add([1] * 500), world.add([2] * 10, max_tokens=2)
    for _ in range(2):
        world.step()
    assert small.completion.finish_reason == "length" and second_long.computed == 0
    assert long.computed > 64 and world.computed <= 64 + 10 + 2 * 18


@pytest.mark.parametrize(
    ("sliding", "full", "tables", "pools"), [(29, 5, 7, 5), (52, 10, 7, 10), (36, 12, 4, 12), (12, 13, 2, 13)]
)
def test_groups_are_padded_to_one_size(sliding, full, tables, pools):
    specs = [CacheSpec(STORES, Sliding(4))] * sliding + [CacheSpec(STORES, Full())] * full
    layout = Layout.of([*specs, CacheSpec(STORES, Sliding(4), source=3)])
    assert (len(layout.groups), len(layout.pools)) == (tables, pools)
    assert len(set(layout.places)) == len(specs) and layout.places[-1] == layout.places[3]
    assert [layout.groups[group] for group, _ in layout.places[:-1]] == specs


@pytest.mark.parametrize("seed", range(60))
def test_no_chunk_or_prefix_hit_cuts_an_image_that_sees_both_ways(seed):
    rng = random.Random(seed)
    size, budget = rng.randint(1, 5), rng.randint(6, 14)
    layout = Layout.of([CacheSpec(STORES, Sliding(5), two_way=True), CacheSpec(STORES, Full())])
    count = layout.max_pages(50, size, budget) + rng.choice([0, 5, 90])
    scheduler = Scheduler(
        PageTables(layout, count, size, 5, 50, caching=True),
        Counter(),
        max_sequences=5,
        max_tokens=budget,
        max_adapters=1,
        shared_prompt_tokens=rng.choice([None, 2]),
        max_chunk=rng.choice([None, 3]),
    )
    first = rng.choice([0, 3])
    images = [Piece(first, first + budget, "image", None, b"a"), Piece(20, 25, "image", None, b"b")]
    requests = []
    for _ in range(2000):
        if len(requests) < 12 and rng.random() < 0.5:
            plain = submission([1] * rng.randint(25, 30), max_tokens=rng.randint(1, 15))
            requests += requests_of(replace(plain, attachments=Attachments(rng.choice([images, []]), None)))
            scheduler.add(requests[-1])
        busy = bool(scheduler.running or scheduler.waiting)
        plan, result = scheduler.schedule(), StepResult()
        assert busy == (0 < plan.size <= budget)
        for request, start, end in plan.work:
            pieces = request.submission.attachments.pieces
            assert not any(image.start < edge < image.end for image in pieces for edge in (start, end))
            result.tokens[request] = [2] * (end == len(request.tokens))
        scheduler.advance(plan)
        scheduler.commit(plan, result)
        if len(requests) == 12 and not busy:
            break
    assert all(len(request.tokens) == request.max_length for request in requests)
