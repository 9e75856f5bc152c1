"""Draws docs/speed.svg from the first table of docs/benchmarks.md: `python benchmarks/chart.py`."""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

DOCS = Path(__file__).parents[1] / "docs"


def read_table() -> dict[str, dict[str, tuple[float, float]]]:
    """Our speed and llama.cpp's, by work and then by format."""
    text = (DOCS / "benchmarks.md").read_text()
    works: dict[str, dict[str, tuple[float, float]]] = {}
    weights = ""
    for line in text[text.index("| ---") :].split("\n\n")[0].splitlines()[1:]:
        name, work, ours, theirs = (cell.strip() for cell in line.split("|")[1:5])
        weights = name.split(",")[0].strip("`").split("-")[0] or weights
        works.setdefault(work, {})[weights] = float(ours), float(theirs)
    return works


def main() -> None:
    works = read_table()
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "speed", "font.family": "sans-serif"})
    figure, axes = plt.subplots(1, len(works), figsize=(11, 3), layout="constrained")
    for axis, (work, speeds) in zip(axes, works.items(), strict=True):
        ours, theirs = np.array([*speeds.values()]).T
        places = np.arange(len(speeds))
        bars = axis.bar(places - 0.2, ours, 0.4, color="#1a66c2", label="tpu-models")
        axis.bar(places + 0.2, theirs, 0.4, color="#b0b4ba", label="llama.cpp")
        axis.bar_label(bars, [f"{ratio:.1f}x" for ratio in ours / theirs])
        axis.set(title=work, xticks=places, xticklabels=[*speeds], ylim=(0, 1.15 * ours.max()))
        axis.spines[["top", "right"]].set_visible(False)
    axes[0].set_ylabel("Tokens a second")
    axes[0].legend(frameon=False, loc="upper left")
    figure.savefig(DOCS / "speed.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
