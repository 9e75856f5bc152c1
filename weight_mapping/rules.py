"""Rules: how a checkpoint's tensors relate to a model's parameters. They are data, and run both ways."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from weight_mapping.errors import ConfigError
from weight_mapping.layout import Side, names_of, parse
from weight_mapping.template import Choices, Template, declared_choices


@dataclass(frozen=True)
class Rule:
    """The tensors called `name` are the parameters called `to`, rearranged by `layout`.

    A field that only `name` has stacks tensors along the layout's axis of that name, and one that only `to`
    has splits a tensor. `sizes` gives the axes that do not follow from the parameter's shape. With `parts`,
    the tensor is split along the layout's axis of that name instead, where each parameter has its own size.
    """

    name: str
    to: str | None = None
    layout: str | None = None
    sizes: Mapping[str, int] = field(default_factory=dict, hash=False)
    parts: str | None = None

    def __post_init__(self) -> None:
        Relation(self)  # A mistake is reported where the rule is written.


@dataclass(frozen=True)
class _Pattern:
    pattern: str

    def __post_init__(self) -> None:
        try:
            re.compile(self.pattern)
        except re.error as error:
            raise ConfigError(f"{self.pattern!r} is not a regular expression: {error}.") from None

    def matches(self, name: str) -> bool:
        return re.fullmatch(self.pattern, name) is not None


@dataclass(frozen=True)
class Ignore(_Pattern):
    """Tensors whose whole name matches, and that no rule uses, are left out knowingly."""

    why: str = "not needed"


@dataclass(frozen=True)
class Keep(_Pattern):
    """Tensors whose whole name matches keep their stored dtype."""


AnyRule = Rule | Ignore | Keep


class Relation:
    """A rule, parsed and checked."""

    def __init__(self, rule: Rule) -> None:
        self.rule = rule
        to = rule.to or rule.name
        self.choices: Choices = declared_choices(rule.name, to)
        self.source = Template(rule.name, self.choices)
        self.target = Template(to, self.choices)
        self.stacked = tuple(name for name in self.source.fields if name not in self.target.fields)
        self.split = tuple(name for name in self.target.fields if name not in self.source.fields)
        self.sides: tuple[Side, Side] | None = parse(rule.layout) if rule.layout else None
        left, right = (set(names_of(side)) for side in self.sides or ((), ()))
        if rule.parts is not None:
            listed = len(self.split) == 1 and self.split[0] in self.choices
            if not listed or self.stacked or left != right or rule.parts not in left - set(rule.sizes):
                raise ConfigError(
                    f"{rule}: `parts` must name an axis of a layout that has the same axes on both sides, "
                    "and `to` must list the parts in one field, as {part:a|b}."
                )
        elif right - left != set(self.stacked) or left - right != set(self.split):
            raise ConfigError(
                f"{rule}: a field that only `name` has must be an axis only on the layout's right, one that "
                "only `to` has must be an axis only on its left, and every other axis must be on both sides."
            )
        if not set(rule.sizes) <= left | right or not all(size > 0 for size in rule.sizes.values()):
            raise ConfigError(f"{rule}: `sizes` must give positive sizes of axes in the layout.")
