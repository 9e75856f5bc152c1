"""The manual's pages, as their code blocks, links and anchors."""

import itertools
import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
_MARKER = re.compile(r"<!--\s*(.*?)\s*-->\s*", re.DOTALL)


@dataclass(frozen=True)
class Block:
    page: Path
    line: int
    """That of its opening fence."""
    language: str
    text: str
    marker: str
    """The comment just above it."""


def blocks(page):
    tokens = _tokens(page)
    for before, token in zip([None, *tokens], tokens, strict=False):
        if token.type == "fence":
            comment = before and before.type == "html_block" and _MARKER.fullmatch(before.content)
            yield Block(
                page, token.map[0] + 1, token.info.strip(), token.content, comment[1] if comment else ""
            )


def links(page):
    """The targets of links and images."""
    inline = (child for token in _tokens(page) for child in token.children or ())
    return [
        each.attrs.get("href", each.attrs.get("src"))
        for each in inline
        if each.type in ("link_open", "image")
    ]


def anchors(page):
    """As GitHub names them: a repeated heading gets a number."""
    tokens, seen = _tokens(page), Counter()
    for opening, heading in itertools.pairwise(tokens):
        if opening.type == "heading_open":
            text = "".join(child.content for child in heading.children)
            name = re.sub(r"[^\w\- ]", "", text.lower()).replace(" ", "-")
            yield f"{name}-{seen[name]}" if seen[name] else name
            seen[name] += 1


def _tokens(page):
    return MarkdownIt("commonmark").enable("table").parse(page.read_text("utf-8"))
