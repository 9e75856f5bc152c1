"""Finding modules by pattern, and helping with a pattern that finds none."""

import difflib
import fnmatch
from collections.abc import Collection, Sequence

from weight_mapping.errors import ConfigError

_MAX_PATTERN = 256


def matching(pattern: str, paths: Collection[str]) -> list[str]:
    """Each part between dots is a shell pattern such as `*` or `[0-3]`, and `**` stands for any parts."""
    if not isinstance(pattern, str) or len(pattern) > _MAX_PATTERN:
        raise ConfigError(f"A pattern is a string of at most {_MAX_PATTERN} characters, not {pattern!r:.80}.")
    found = [path for path in paths if _matches(pattern.split("."), path.split("."))]
    if not found:
        raise ConfigError(f"{pattern!r} matches nothing in this model. {near(pattern, paths)}")
    return found


def near(wanted: str, paths: Collection[str]) -> str:
    """A sentence with the paths whose whole or end is most like that, with `*` for their numbers."""

    def likeness(path: str) -> float:
        end = ".".join(path.split(".")[-wanted.count(".") - 1 :])
        return max(difflib.SequenceMatcher(None, _starred(wanted), each).ratio() for each in (path, end))

    examples = {_starred(path): path for path in paths}
    best = sorted(examples, key=likeness, reverse=True)[:5]
    return f"Near names: {', '.join(best)}." + (f" The last such is {examples[best[0]]}." if best else "")


def _starred(path: str) -> str:
    return ".".join("*" if part.isdecimal() else part for part in path.split("."))


def _matches(pattern: Sequence[str], parts: Sequence[str]) -> bool:
    reached = {0}
    for piece in pattern:
        if piece == "**":
            reached = set(range(min(reached, default=len(parts) + 1), len(parts) + 1))
        else:
            reached = {n + 1 for n in reached if n < len(parts) and fnmatch.fnmatchcase(parts[n], piece)}
    return len(parts) in reached
