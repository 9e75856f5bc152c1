"""Planning: from names and shapes alone, which tensors make which parameters."""

import itertools
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from weight_mapping import fused
from weight_mapping.errors import CheckpointError, ConfigError
from weight_mapping.layout import Shape, Side, coarsen, names_of, shape_of, solve
from weight_mapping.rearranged import Rearranged
from weight_mapping.rules import AnyRule, Ignore, Keep, Relation, Rule
from weight_mapping.template import Template
from weight_mapping.tensor import Tensor

Shapes = Mapping[str, Shape]
Prefixes = Mapping[str, str]
"""From the start of a rule's name to what a checkpoint puts before it. The longest start counts."""

MAX_TENSORS = 500_000
"""The most that a model's rules may name. The largest published checkpoints have about 200,000."""
_SHOWN = 8


@dataclass(frozen=True, eq=False)
class Link:
    """One use of a rule. It has several sources where it stacks, and several targets where it splits."""

    relation: Relation
    sources: tuple[str, ...]
    targets: tuple[str, ...]
    shape: Shape
    """Of each source."""
    sizes: Mapping[str, int]
    lengths: tuple[int, ...] = ()
    """Of each target along the rule's `parts`."""

    def load(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """The targets, from one tensor for each source. Their scales or zero points will do as well."""
        if self.relation.sides is None:
            return list(tensors)
        if axis := self.relation.rule.parts:
            return fused.split(tensors[0], self.relation.sides, self.sizes, axis, self.lengths)
        return self._rearrange(tensors, self.relation.sides, self.relation.stacked, self.relation.split)

    def export(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """The inverse of `load`."""
        if self.relation.sides is None:
            return list(tensors)
        if axis := self.relation.rule.parts:
            return [fused.join(tensors, self.relation.sides, self.sizes, axis, self.lengths, self.sources[0])]
        return self._rearrange(tensors, self.relation.sides[::-1], self.relation.split, self.relation.stacked)

    def _rearrange(
        self,
        parts: Sequence[Tensor],
        sides: tuple[Side, Side],
        stacked: tuple[str, ...],
        split: tuple[str, ...],
    ) -> list[Tensor]:
        kinds = {f"{dtype}{list(shape)}" for dtype, shape in {(part.dtype, part.shape) for part in parts}}
        if len(kinds) > 1:
            raise CheckpointError(f"The parts of {self.targets[0]} differ: {', '.join(sorted(kinds))}.")
        sizes = coarsen(self.sizes, sides[0], parts[0].shape)
        positions = itertools.product(*(range(self.sizes[name]) for name in split))
        return [
            Rearranged(
                parts,
                *sides,
                sizes,
                stacked,
                # Several positions share one scale where a group is wider than the axis's step.
                {name: i * sizes[name] // self.sizes[name] for name, i in zip(split, position, strict=True)},
            )
            for position in positions
        ]


@dataclass(frozen=True)
class Plan:
    """A checkpoint and a model, accounted for in full."""

    links: tuple[Link, ...]
    prefixes: Prefixes
    ignored: Mapping[str, str]
    """Why each tensor that no link uses is left out."""
    kept: frozenset[str]
    """The parameters that keep their stored dtype."""

    def load(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Every parameter, lazily."""
        loaded = ((link, link.load([tensors[name] for name in link.sources])) for link in self.links)
        return {name: part for link, parts in loaded for name, part in zip(link.targets, parts, strict=True)}

    def export(self, parameters: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Every tensor of the checkpoint but the ignored ones, lazily."""
        made = ((link, link.export([parameters[name] for name in link.targets])) for link in self.links)
        return {name: part for link, parts in made for name, part in zip(link.sources, parts, strict=True)}


def plan(
    rules: Sequence[AnyRule], parameters: Shapes, stored: Shapes, prefixes: Sequence[Prefixes] = ({},)
) -> Plan:
    """Match a checkpoint to a model, or report every missing, unused and misshapen tensor at once."""
    draft = plan_export(rules, parameters, stored, prefixes)
    expected = {name: link.shape for link in draft.links for name in link.sources}
    ignores = [rule for rule in rules if isinstance(rule, Ignore)]
    ignored = {
        name: rule.why
        for name in stored
        if name not in expected
        for rule in reversed(ignores)
        if rule.matches(name)
    }
    require_fit(expected, {name: shape for name, shape in stored.items() if name not in ignored})
    return Plan(draft.links, draft.prefixes, ignored, draft.kept)


def require_fit(expected: Shapes, stored: Shapes) -> None:
    problems = {
        "missing": [(name, "") for name in expected if name not in stored],
        "unused": [(name, "") for name in stored if name not in expected],
        "misshapen": [
            (name, f" is {list(stored[name])}, not {list(shape)}")
            for name, shape in expected.items()
            if tuple(stored.get(name, shape)) != shape
        ],
    }
    if any(problems.values()):
        raise CheckpointError(
            "The tensors do not fit the model that the config describes.\n"
            + "".join(_abridge(kind, found) for kind, found in problems.items() if found)
            + "Check that config.json and all the weight files come from the same model."
        )


def plan_export(
    rules: Sequence[AnyRule],
    parameters: Shapes,
    like: Shapes | None = None,
    prefixes: Sequence[Prefixes] = ({},),
) -> Plan:
    """The tensors that would hold a model. Among alternatives, `like` decides by name and then by shape."""
    like = like or {}
    groups = _group([Relation(rule) for rule in rules if isinstance(rule, Rule)], parameters)

    def found(option: Prefixes) -> int:
        return sum(prefixed(group.first_source(), option) in like for group in groups)

    chosen = max(prefixes, key=found)
    sizes = [group.sizes(parameters, like, chosen) for group in groups]
    stacks = (
        math.prod(own[axis] for axis in g.relation.stacked) for g, own in zip(groups, sizes, strict=True)
    )
    if (count := sum(stacks)) > MAX_TENSORS:
        raise ConfigError(
            f"The config describes {count:,} tensors, which is over the limit of {MAX_TENSORS:,}. Check its "
            "numbers of layers and experts."
        )
    candidates = [group.link(own, parameters, chosen) for group, own in zip(groups, sizes, strict=True)]
    links = []
    placed = set[str]()

    def preference(link: Link) -> tuple[bool, bool]:
        shapes = [tuple(like[name]) for name in link.sources if name in like]
        return not shapes, link.shape not in shapes

    for link in sorted(candidates, key=preference):
        if placed.isdisjoint(link.targets) and all(name in parameters for name in link.targets):
            links.append(link)
            placed.update(link.targets)
    if orphans := [(name, "") for name in parameters if name not in placed]:
        raise ConfigError(
            "Every parameter needs a weight rule.\n" + _abridge("without one", orphans).rstrip()
        )
    order = {name: position for position, name in enumerate(parameters)}
    links.sort(key=lambda link: order[link.targets[0]])
    keeps = [rule for rule in rules if isinstance(rule, Keep)]
    kept = (link.targets for link in links if any(rule.matches(link.sources[0]) for rule in keeps))
    return Plan(tuple(links), chosen, {}, frozenset(itertools.chain.from_iterable(kept)))


def links_for(rules: Sequence[Rule], parameters: Shapes) -> list[Link]:
    """Every use of these rules whose parameters all exist. Others need no rule."""
    groups = _group([Relation(rule) for rule in rules], parameters)
    links = (group.link(group.sizes(parameters, {}, {}), parameters, {}) for group in groups)
    return [link for link in links if all(name in parameters for name in link.targets)]


def prefixed(name: str, prefixes: Prefixes) -> str:
    """A rule's name as a checkpoint spells it."""
    start = max((start for start in prefixes if name.startswith(start)), key=len, default=None)
    return name if start is None else prefixes[start] + name


def fold(name: str) -> str:
    """The name with `*` for each layer or expert number."""
    return re.sub(r"(?<![^.])\d+(?![^.])", "*", name)


@dataclass(frozen=True)
class _Group:
    """The parameters that one use of a rule would give: the values of their fields, by name."""

    relation: Relation
    members: dict[str, dict[str, str]]

    def first_source(self) -> str:
        return self._names(self.relation.source, self.relation.stacked, defaultdict(lambda: 1))[0]

    def sizes(self, parameters: Shapes, like: Shapes, prefixes: Prefixes) -> Mapping[str, int]:
        """Of each axis that the rule names."""
        relation = self.relation
        name = next(iter(self.members))
        shape = tuple(parameters[name])
        if relation.sides is None:
            return {}
        left, right = relation.sides
        known = dict(relation.rule.sizes)
        known |= {
            axis: len(relation.choices[axis])
            for axis in relation.split + relation.stacked
            if axis in relation.choices
        }
        for axis in set(relation.split) - set(known):
            known[axis] = 1 + max(int(values[axis]) for values in self.members.values())
        sizes = solve(
            known, (right, shape), (left, tuple(like.get(prefixed(self.first_source(), prefixes), ())))
        )
        if unknown := [axis for axis in names_of(left + right) if axis not in sizes]:
            if like:
                # The tensor that would tell is absent or of another rank, which `plan` goes on to report.
                sizes = solve(sizes | dict.fromkeys(unknown[1:], 1), (right, shape))
            else:
                raise ConfigError(f"{relation.rule}: give `sizes` for all but one of {', '.join(unknown)}.")
        if joined := relation.rule.parts:
            lengths = self._lengths(sizes, parameters)
            wanted = {member: shape_of(right, sizes | {joined: length}) for member, length in lengths.items()}
            sizes[joined] = sum(lengths.values())
        else:
            wanted = dict.fromkeys(self.members, shape_of(right, sizes))
        if any(tuple(parameters[member]) != wanted[member] for member in self.members):
            raise ConfigError(f"{relation.rule} cannot give {name} its shape {list(shape)}.")
        return sizes

    def _lengths(self, sizes: Mapping[str, int], parameters: Shapes) -> dict[str, int]:
        """Of each member along the rule's `parts`, if it has any."""
        axis = self.relation.rule.parts
        if axis is None or self.relation.sides is None:
            return {}
        others = {name: size for name, size in sizes.items() if name != axis}
        right = self.relation.sides[1]
        return {name: solve(others, (right, tuple(parameters[name]))).get(axis, 0) for name in self.members}

    def link(self, sizes: Mapping[str, int], parameters: Shapes, prefixes: Prefixes) -> Link:
        relation = self.relation
        first = self.first_source()
        prefix = prefixed(first, prefixes).removesuffix(first)
        if relation.sides is None:
            name = next(iter(self.members))
            return Link(relation, (prefix + first,), (name,), tuple(parameters[name]), {})
        sources = tuple(prefix + source for source in self._names(relation.source, relation.stacked, sizes))
        targets = self._names(relation.target, relation.split, sizes)
        lengths = self._lengths(sizes, parameters)
        in_order = tuple(lengths[name] for name in targets if name in lengths)
        return Link(relation, sources, targets, shape_of(relation.sides[0], sizes), sizes, in_order)

    def _names(self, template: Template, axes: tuple[str, ...], sizes: Mapping[str, int]) -> tuple[str, ...]:
        shared = next(iter(self.members.values()))
        options = (self.relation.choices.get(axis) or map(str, range(sizes[axis])) for axis in axes)
        return tuple(
            template.format(shared | dict(zip(axes, values, strict=True)))
            for values in itertools.product(*options)
        )


def _group(relations: Sequence[Relation], parameters: Iterable[str]) -> list[_Group]:
    groups = []
    for relation in relations:
        uses: dict[tuple[str, ...], dict[str, dict[str, str]]] = defaultdict(dict)
        for name in parameters:
            if (values := relation.target.match(name)) is not None:
                shared = tuple(value for key, value in values.items() if key not in relation.split)
                uses[shared][name] = values
        groups += [_Group(relation, members) for members in uses.values()]
    return groups


def _abridge(kind: str, problems: Sequence[tuple[str, str]]) -> str:
    """One line for each kind of name, so that a fault in every layer does not hide the others."""
    alike = defaultdict(list)
    for name, detail in problems:
        alike[fold(name)].append(name + detail)
    lines = [same[0] + (f" (and {len(same) - 1} like it)" if same[1:] else "") for same in alike.values()]
    if hidden := sum(map(len, list(alike.values())[_SHOWN:])):
        lines[_SHOWN:] = [f"and {hidden} more"]
    return f"  {len(problems)} {kind}:\n" + "".join(f"    {line}\n" for line in lines)
