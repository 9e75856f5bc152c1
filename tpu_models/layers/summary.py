"""A model as a table for people: sizes, dtypes, quantization and sharding, with like layers folded."""

import html
import itertools
import math
import re
from collections.abc import Iterable
from typing import Any

import jax
import qwix
from flax import nnx

from tpu_models.layers.params import Frozen
from weight_mapping.files import readable

_COLUMNS = ("Name", "Shape", "Type", "Split", "Parameters", "Size")
_NUMBER = re.compile(r"(?<=\.)\d+(?=\.)")
_NUMERIC = 4
"""The columns from this one on are aligned to the right."""


def as_text(model: nnx.Module) -> str:
    title, rows = _describe(model)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = (
        "  ".join(
            cell.rjust(widths[n]) if n >= _NUMERIC else cell.ljust(widths[n]) for n, cell in enumerate(row)
        )
        for row in rows
    )
    return "\n".join([title, *lines])


def as_html(model: nnx.Module) -> str:
    def line(row: Iterable[str], tag: str) -> str:
        cells = (
            f'<{tag} style="text-align:{"right" if n >= _NUMERIC else "left"}">{html.escape(cell)}</{tag}>'
            for n, cell in enumerate(row)
        )
        return f"<tr>{''.join(cells)}</tr>"

    title, (head, *rows) = _describe(model)
    body = "".join(line(row, "td") for row in rows)
    return f"<p><b>{html.escape(title)}</b></p><table><thead>{line(head, 'th')}</thead>{body}</table>"


def _describe(model: nnx.Module) -> tuple[str, list[tuple[str, ...]]]:
    alike: dict[tuple[str, ...], dict[int, nnx.Variable]] = {}
    for path, module in nnx.iter_modules(model):
        for name, variable in vars(module).items():
            if isinstance(variable, nnx.Variable) and hasattr(value := variable.get_value(), "shape"):
                dotted = ".".join(map(str, (*path, name)))
                number = _NUMBER.search(dotted)
                shape = " x ".join(map(str, value.shape))
                kind = _type(value, getattr(module, "activations", None))
                key = (_NUMBER.sub("*", dotted, count=1), shape, kind, _split(value))
                alike.setdefault(key, {})[int(number[0]) if number else 0] = variable
    rows = [
        (
            name.replace("*", _ranges(held)),
            *cells,
            f"{_count(held.values()):,}",
            readable(_bytes(held.values())),
        )
        for (name, *cells), held in sorted(alike.items())
    ]
    variables = [variable for held in alike.values() for variable in held.values()]
    title = f"{type(model).__name__}: {_count(variables):,} parameters, {readable(_bytes(variables))}"
    if adapters := _count(each for each in variables if isinstance(each, nnx.LoRAParam)):
        title += f", with {adapters:,} parameters in adapters"
    return f"{title}, {_place(next(iter(jax.tree.leaves(variables)), None))}", [_COLUMNS, *rows]


def _count(variables: Iterable[nnx.Variable]) -> int:
    return sum(math.prod(each.get_value().shape) for each in variables if not isinstance(each, Frozen))


def _bytes(variables: Iterable[nnx.Variable]) -> int:
    parts = jax.tree.leaves(list(variables))
    return sum(math.prod(part.shape) * jax.dtypes.itemsize_bits(part.dtype) for part in parts) // 8


def _type(value: Any, activations: Any) -> str:
    if not isinstance(value, qwix.QArray):
        return str(getattr(value, "dtype", type(value).__name__))
    tile = "x".join(str(size) for size in value.scale_tile_shape if size > 1) or "1"
    return f"{value.qvalue.dtype}, scale per {tile}" + (
        f", {activations.qtype} inputs" if activations else ""
    )


def _split(value: Any) -> str:
    spec = getattr(getattr(jax.tree.leaves(value)[0], "sharding", None), "spec", ())
    names = ["+".join((axes,) if isinstance(axes, str) else axes or ("-",)) for axes in spec]
    return ", ".join(names) if any(spec) else "-"


def _place(array: Any) -> str:
    where: Any = getattr(array, "sharding", None)
    if hasattr(where, "mesh"):
        return "on a mesh of " + ", ".join(f"{name}={size}" for name, size in where.mesh.shape.items())
    if isinstance(array, jax.ShapeDtypeStruct | jax.core.Tracer | None):
        return "abstract"
    return f"on {getattr(array, 'device', 'the host')}"


def _ranges(numbers: Iterable[int]) -> str:
    """As in `0-2,5`."""
    runs = [
        [n for _, n in run] for _, run in itertools.groupby(enumerate(sorted(numbers)), lambda p: p[1] - p[0])
    ]
    return ",".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs)
