"""Runs notebooks, and writes each one's first figure to notebooks/figures/ for their index.

python scripts/notebook_figures.py [02_inside ...]
"""

import base64
import io
import sys
import tempfile
from pathlib import Path

import nbformat
from nbclient import NotebookClient
from PIL import Image

FOLDER = Path(__file__).parents[1] / "notebooks"
LARGEST = (800, 400)
COLOURS = 64


def write_figure(name: str, notebook: nbformat.NotebookNode) -> Path:
    with tempfile.TemporaryDirectory() as scratch:
        NotebookClient(notebook, timeout=1800, resources={"metadata": {"path": scratch}}).execute()
    shown = (output.get("data", {}) for cell in notebook.cells for output in cell.get("outputs", ()))
    encoded = next((data["image/png"] for data in shown if "image/png" in data), None)
    if encoded is None:
        sys.exit(f"{name} shows no figure.")
    image = Image.open(io.BytesIO(base64.b64decode(encoded))).convert("RGB")
    image.thumbnail(LARGEST, Image.Resampling.LANCZOS)
    path = FOLDER / "figures" / f"{name}.png"
    path.parent.mkdir(exist_ok=True)
    image.quantize(COLOURS, Image.Quantize.MAXCOVERAGE).save(path, optimize=True)
    return path


def main() -> None:
    known = sorted(path.stem for path in FOLDER.glob("*.ipynb"))
    names = [Path(name).stem for name in sys.argv[1:]] or known
    if unknown := set(names) - set(known):
        sys.exit(f"There is no notebook {unknown.pop()}. There are {', '.join(known)}.")
    for name in names:
        print(write_figure(name, nbformat.read(FOLDER / f"{name}.ipynb", as_version=4)), flush=True)


if __name__ == "__main__":
    main()
