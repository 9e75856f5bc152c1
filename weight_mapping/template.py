"""Name templates, which match names and also write them."""

import re
from collections.abc import Mapping

from weight_mapping.errors import ConfigError

_FIELD = re.compile(r"\{(\w+)(?::([^{}]+))?\}")
_INTEGER = "0|[1-9][0-9]*"

Choices = Mapping[str, tuple[str, ...]]


def declared_choices(*texts: str) -> Choices:
    """The words that each `{field:a|b}` in these templates may stand for."""
    choices: dict[str, tuple[str, ...]] = {}
    for text in texts:
        for field, listed in _FIELD.findall(text):
            words = tuple(listed.split("|"))
            if listed and (choices.setdefault(field, words) != words or len(set(words)) < len(words)):
                raise ConfigError(f"{{{field}}} in {text!r} needs one list of distinct choices.")
    return choices


class Template:
    """`{L}` stands for `layers.<n>`, `{field:a|b}` for one of the words, any other `{field}` for a number."""

    def __init__(self, text: str, choices: Choices) -> None:
        self.fields: list[str] = []
        pattern = ""
        self._format = ""
        parts = _FIELD.split(text.replace("{L}", "layers.{L}"))
        for literal, field in zip(parts[::3], [*parts[1::3], None], strict=True):
            if "{" in literal or "}" in literal:
                raise ConfigError(f"{text!r} has a brace that is not part of a {{field}} or {{field:a|b}}.")
            pattern += re.escape(literal)
            self._format += literal
            if field is None:
                break
            if not field.isidentifier():
                raise ConfigError(f"{{{field}}} in {text!r} must be named by a word.")
            self._format += f"{{{field}}}"
            if field in self.fields:
                pattern += f"(?P={field})"
            else:
                options = "|".join(map(re.escape, choices[field])) if field in choices else _INTEGER
                pattern += f"(?P<{field}>{options})"
                self.fields.append(field)
        self._pattern = re.compile(pattern)

    def match(self, name: str) -> dict[str, str] | None:
        found = self._pattern.fullmatch(name)
        return found.groupdict() if found else None

    def format(self, values: Mapping[str, str]) -> str:
        return self._format.format_map(values)
