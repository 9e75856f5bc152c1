"""What a recipe did to a model."""

import dataclasses
import re
from collections.abc import Iterable, Mapping
from typing import Any

from quantization import recipes
from weight_mapping.files import readable


@dataclasses.dataclass(frozen=True)
class Match:
    """The layers that one rule decided, and their weights' packed bytes."""

    layers: tuple[str, ...]
    bytes_before: int
    bytes_after: int


@dataclasses.dataclass(frozen=True)
class Report:
    """`str()` gives it as text."""

    recipe: recipes.Recipe
    matches: tuple[Match, ...]
    """One for each rule."""
    bytes_before: int
    bytes_after: int
    """Both count every parameter of the model."""
    notes: tuple[str, ...] = ()

    def __str__(self) -> str:
        lines = [
            f"Recipe {self.recipe.name or 'of your own'}: {_change(self.bytes_before, self.bytes_after)}"
        ]
        for number, (rule, match) in enumerate(zip(self.recipe.rules, self.matches, strict=True), 1):
            fields = ", ".join(f"{name}={value}" for name, value in rule.to_dict().items())
            effect = _change(match.bytes_before, match.bytes_after) if rule.weight_qtype else "left as stored"
            lines.append(f"  Rule {number} ({fields})")
            lines.append(f"    {len(match.layers)} matched, {effect}: {summarize(match.layers)}")
        return "\n".join(lines + [f"  {note}" for note in self.notes])

    def to_dict(self) -> dict[str, Any]:
        matches = [vars(match) | {"layers": list(match.layers)} for match in self.matches]
        return vars(self) | {"recipe": self.recipe.to_dict(), "matches": matches, "notes": list(self.notes)}

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> "Report":
        recipe = recipes.resolve(dict(data["recipe"]))
        matches = tuple(
            Match(tuple(m["layers"]), m["bytes_before"], m["bytes_after"]) for m in data["matches"]
        )
        return cls(recipe, matches, data["bytes_before"], data["bytes_after"], tuple(data["notes"]))


def summarize(paths: Iterable[str]) -> str:
    """Dotted paths, with a star for the number where several differ only in that."""
    kinds: dict[str, list[str]] = {}
    for path in paths:
        kinds.setdefault(re.sub(r"\b\d+\b", "*", path), []).append(path)
    return ", ".join(kind if len(same) > 1 else same[0] for kind, same in kinds.items())


def _change(before: int, after: int) -> str:
    return f"{readable(before)} -> {readable(after)}"
