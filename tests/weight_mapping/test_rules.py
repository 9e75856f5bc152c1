import itertools
import math
import re

import einops
import numpy as np
import pytest

from weight_mapping import Ignore, Keep, Rule
from weight_mapping.arrays import materialize
from weight_mapping.errors import CheckpointError, ConfigError
from weight_mapping.planning import plan, plan_export
from weight_mapping.tensor import InMemory

STACK = Rule("{L}.experts.{expert}.{p:up|down}", to="{L}.{p}", layout="out in -> expert in out")
FUSED = Rule("{L}.experts.fused", to="{L}.{p:up|down}", layout="expert in (out p) -> expert in out")


def numbered(*shape, start=0):
    return np.arange(start, start + math.prod(shape), dtype=np.float32).reshape(shape)


def shapes(tensors):
    return {name: tensor.shape for name, tensor in tensors.items()}


def lazy(tensors):
    return {name: InMemory(tensor) for name, tensor in tensors.items()}


def assert_same(found, expected):
    assert found.keys() == expected.keys()
    for name, tensor in found.items():
        np.testing.assert_array_equal(materialize(tensor), expected[name], name, strict=True)


def random_index(rng, shape):
    return tuple(slice(*sorted(rng.integers(0, size + 1, 2).tolist())) for size in shape)


def random_side(rng, names):
    names = list(rng.permutation(names))
    cuts = [0, *(i for i in range(1, len(names)) if rng.random() < 0.6), len(names)]
    return " ".join(f"({' '.join(names[a:b])})" for a, b in itertools.pairwise(cuts))


@pytest.mark.parametrize("seed", range(150))
def test_any_slice_of_any_layout_equals_einops_in_both_directions(seed):
    rng = np.random.default_rng(seed)
    sizes = {name: int(rng.integers(1, 5)) for name in ["a", "b", "c"][: rng.integers(1, 4)]}
    stack, split = (["e"] if rng.random() < 0.5 else []), (["p"] if rng.random() < 0.5 else [])
    left, right = random_side(rng, [*sizes, *split]), random_side(rng, [*sizes, *stack])
    sizes |= {name: int(rng.integers(1, 4)) for name in stack + split}
    rule = Rule("w.{e}" if stack else "w.0", "v.{p}" if split else "v.0", f"{left} -> {right}", sizes)

    left, right = f"({' '.join(stack)}) {left}", f"({' '.join(split)}) {right}"
    sources = einops.rearrange(numbered(*sizes.values()), f"{' '.join(sizes)} -> {left}")
    targets = einops.rearrange(sources, f"{left} -> {right}", **sizes)
    stored = {f"w.{i}": tensor for i, tensor in enumerate(sources)}
    wanted = {f"v.{i}": tensor for i, tensor in enumerate(targets)}

    mapping = plan([rule], shapes(wanted), shapes(stored))
    for found, expected in ((mapping.load(lazy(stored)), wanted), (mapping.export(lazy(wanted)), stored)):
        assert_same(found, expected)
        for name, tensor in found.items():
            for _ in range(4):
                index = random_index(rng, tensor.shape)
                np.testing.assert_array_equal(tensor.read(index), expected[name][index], strict=True)


def test_whichever_alternative_the_checkpoint_has_is_used_and_exported():
    wanted = {"layers.0.up": numbered(12, 2, 3), "layers.0.down": numbered(12, 2, 3, start=100)}
    apart = {
        f"layers.0.experts.{e}.{p}": wanted[f"layers.0.{p}"][e].T for e in range(12) for p in ("up", "down")
    }
    fused = {"layers.0.experts.fused": np.stack(list(wanted.values()), -1).reshape(12, 2, 6)}
    for stored in (apart, fused):
        mapping = plan([STACK, FUSED], shapes(wanted), shapes(stored))
        assert_same(mapping.load(lazy(stored)), wanted)
        assert_same(mapping.export(lazy(wanted)), stored)
    assert_same(plan_export([FUSED, STACK], shapes(wanted)).export(lazy(wanted)), fused)


def test_a_slice_reads_only_its_own_share_of_the_sources():
    reads = []

    class Watched(InMemory):
        def read(self, index):
            reads.append((self.array[0, 0], index))
            return super().read(index)

    stored = {f"layers.0.experts.{e}.up": Watched(np.full((6, 8), e)) for e in range(4)}
    mapping = plan([STACK], {"layers.0.up": (4, 8, 6)}, shapes(stored))
    mapping.load(stored)["layers.0.up"].read(np.s_[2:3, 0:4, 3:6])
    assert reads == [(2, np.s_[3:6, 0:4])]


def test_scales_follow_their_tensor_through_a_rule():
    link = plan(
        [FUSED], {"layers.0.up": (2, 8, 3), "layers.0.down": (2, 8, 3)}, {"layers.0.experts.fused": (2, 8, 6)}
    )
    scales = numbered(2, 2, 6)
    up, down = link.links[0].load([InMemory(scales)])
    assert_same({"up": up, "down": down}, {"up": scales[..., 0::2], "down": scales[..., 1::2]})
    assert_same({"all": link.links[0].export([up, down])[0]}, {"all": scales})


def test_the_prefixes_that_fit_the_checkpoint_are_chosen():
    options = [{"": "model.", "head": ""}, {"": "text.model.", "head": "text."}]
    stored = {"text.model.norm": (2,), "text.head": (2,)}
    mapping = plan([Rule("{m:norm|head}")], {"norm": (2,), "head": (2,)}, stored, options)
    assert [link.sources for link in mapping.links] == [("text.model.norm",), ("text.head",)]


def test_ignore_and_keep():
    rules = [Rule("{L}.{p:w|bias}"), Keep(r".*\.bias"), Ignore(r"layers\.\d+\..*", why="spare")]
    wanted = {"layers.0.w": (2,), "layers.0.bias": (2,)}
    mapping = plan(rules, wanted, wanted | {"layers.1.w": (2,)})
    assert mapping.ignored == {"layers.1.w": "spare"}
    assert mapping.kept == {"layers.0.bias"}


def test_every_fault_is_reported_at_once_and_briefly():
    wanted = {f"layers.{n}.{p}": (2, 3) for n in range(40) for p in "ab"}
    stored = {f"layers.{n}.a": (2, 3) for n in range(40)} | {"layers.7.a": (3, 2), "stray": (1,)}
    with pytest.raises(CheckpointError) as caught:
        plan([Rule("{L}.{p:a|b}")], wanted, stored)
    message = str(caught.value)
    assert "40 missing:\n    layers.0.b (and 39 like it)" in message
    assert "1 unused:\n    stray" in message
    assert "layers.7.a is [3, 2], not [2, 3]" in message
    assert len(message.splitlines()) < 10


def test_a_missing_a_spare_and_a_misshapen_expert_are_named():
    stored = {f"layers.0.experts.{e}.up": (3, 2) for e in (0, 2, 3)} | {"layers.0.experts.0.up": (6,)}
    with pytest.raises(CheckpointError, match=r"(?s)missing.*experts\.1\..*unused.*experts\.3\..*is \[6\]"):
        plan([STACK], {"layers.0.up": (3, 2, 3)}, stored)


def test_a_parameter_without_a_rule_is_never_left_unfilled():
    with pytest.raises(ConfigError, match=r"(?s)needs a weight rule.*forgotten"):
        plan([Rule("a")], {"a": (1,), "forgotten": (1,)}, {"a": (1,), "forgotten": (1,)})


def test_stacked_tensors_must_share_a_dtype():
    stored = {f"layers.0.experts.{e}.up": InMemory(np.zeros((3, 2), kind)) for e, kind in enumerate("fe")}
    with pytest.raises(CheckpointError, match=re.escape("float16[3, 2], float32[3, 2]")):
        plan([STACK], {"layers.0.up": (2, 2, 3)}, shapes(stored)).load(stored)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Rule("a.{e}", to="a"), "only `name` has"),
        (lambda: Rule("a", layout="x y -> x"), "both sides"),
        (lambda: Rule("a", layout="x y"), "not of the form"),
        (lambda: Rule("a", layout="x x -> x"), "used once"),
        (lambda: Rule("a.{"), "brace"),
        (lambda: Rule("{p:a|b}", to="{p:a|c}"), "one list"),
        (lambda: Rule("a", layout="x -> x", sizes={"y": 2}), "sizes"),
        (lambda: Ignore("("), "not a regular expression"),
    ],
)
def test_a_wrong_rule_is_refused_where_it_is_written(make, message):
    with pytest.raises(ConfigError, match=message):
        make()


@pytest.mark.parametrize("seed", range(12))
def test_unequal_parts_in_any_slice_and_both_directions(seed):
    rng, heads = np.random.default_rng(seed), 1 + seed % 2
    rule = Rule(
        "qkv", to="{p:q|k|v}", layout="in (head out) -> (head out) in", sizes={"head": heads}, parts="out"
    )
    fused = numbered(5, heads * 9)
    cut = np.split(fused.reshape(5, heads, 9), [6, 8], axis=2)
    wanted = {name: part.reshape(5, -1).T for name, part in zip("qkv", cut, strict=True)}
    mapping = plan([rule], shapes(wanted), {"qkv": fused.shape})
    found = mapping.load(lazy({"qkv": fused})) | mapping.export(lazy(wanted))
    for name, whole in (wanted | {"qkv": fused}).items():
        np.testing.assert_array_equal(materialize(found[name]), whole)
        index = random_index(rng, whole.shape)
        np.testing.assert_array_equal(found[name].read(index), whole[index])


def test_the_scales_of_unequal_parts_follow_them():
    rule = Rule("qk", to="{p:q|k}", layout="out in -> out in", parts="out")
    (link,) = plan([rule], {"q": (8, 6), "k": (4, 6)}, {"qk": (12, 6)}).links
    for scales, cuts in ((numbered(12, 2), 8), (numbered(3, 1), 2), (numbered(1, 6), None)):
        parts = link.load([InMemory(scales)])
        wanted = np.split(scales, [cuts]) if cuts else [scales, scales]
        assert_same(dict(enumerate(parts)), dict(enumerate(wanted)))
        np.testing.assert_array_equal(materialize(link.export(parts)[0]), scales)
    with pytest.raises(CheckpointError, match="straddle"):
        link.load([InMemory(numbered(2, 1))])
    with pytest.raises(CheckpointError, match=r"qk is \[11, 6\], not \[12, 6\]"):
        plan([rule], {"q": (8, 6), "k": (4, 6)}, {"qk": (11, 6)})
    with pytest.raises(ConfigError, match="`parts` must name an axis"):
        Rule("qk", to="{p:q|k}", parts="out")
