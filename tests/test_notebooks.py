"""Each notebook runs with small settings in a kernel of its own, which then checks what the text claims."""

import ast
import os
import re
import textwrap
from pathlib import Path

import nbformat
import pytest

import tpu_models
import tpu_models.layers
import weight_mapping

FOLDER = Path(__file__).parents[1] / "notebooks"
NOTEBOOKS = sorted(path.stem for path in FOLDER.glob("*.ipynb"))
CLAIMS = {
    "01_generate": """
        assert "Paris" in answer and list(place) == ["city", "country"]
        assert gap < 0.1 < np.abs(sampled).mean()
    """,
    "02_inside": """
        np.testing.assert_allclose(lens[-1], jax.nn.softmax(logits[0]), atol=1e-4)
        assert tokenizer.decode(lens[-1, -1].argmax()) == " Paris"
        intact, control, silenced = (curve[period:].mean() for curve in curves.values())
        assert silenced > 3 * max(intact, control)
        assert any(word in tokenizer.decode(rows[-1]) for word in ("sea", "ocean", "wave", "water"))
        assert len(set(map(tokenizer.decode, rows))) == len(rows)
        assert (routed.sum((2, 3)) == config["num_experts_per_tok"]).all()
    """,
    "03_quantize": """
        (large, _, near), (small, _, far), (between, _, mixed) = results.values()
        assert small < between < large and near < far and mixed < 0.75 * far
        assert 1 / 2 < sum(cost.values()) / far < 2
    """,
    "04_finetune": """
        first, last = checks[0], checks[STEPS]
        assert last["loss"] < first["loss"] / 3
        assert not any(answer.startswith('{"what": ') for answer in first["answers"])
        assert all(answer.startswith('{"what": ') for answer in last["answers"])
        np.testing.assert_allclose(list(exported.values()), last["loss"], rtol=1e-3)
    """,
    "05_shard": """
        assert [plan["fits"] for plan in plans.values()] == [False, True]
        assert plans["v6e-4"]["smallest_slice"] == "v6e-8"
        whole = 2 * 70_553_706_496 / GIB
        np.testing.assert_allclose(list(held.values()), [whole, whole / 4, whole / 4], rtol=1e-3)
        assert difference < 1e-3 and len(jax.tree.leaves(sharded)[0].devices()) == 4
    """,
    "06_architecture": """
        assert abs(sample.cumulative_logprob - dense) < 1e-3
        assert max(right.values()) < 1e-4 and len(right) == 5
        assert [path for path, error in wrong.items() if error > 1e-4][0] == "layers.2"
    """,
    "07_grpo": """
        assert after > before + 0.2 and np.mean(rewards[-3:]) > np.mean(rewards[:3])
        assert run.history[-1]["completions/clipped_ratio"] < run.history[0]["completions/clipped_ratio"]
    """,
}


def read(name):
    return nbformat.read(FOLDER / f"{name}.ipynb", as_version=4)


def code_cells(notebook):
    return [cell for cell in notebook.cells if cell.cell_type == "code"]


@pytest.mark.parametrize("name", NOTEBOOKS)
def test_it_is_listed_has_no_outputs_and_links_to_what_exists(name):
    notebook = read(name)
    assert f"({name}.ipynb)" in (FOLDER / "README.md").read_text()
    assert f"(figures/{name}.png)" in (FOLDER / "README.md").read_text()
    assert (FOLDER / "figures" / f"{name}.png").stat().st_size < 64 * 1024
    assert not any(cell.outputs or cell.execution_count for cell in code_cells(notebook))
    for link in re.findall(r"\]\((\.\./[^)#]+)", "".join(cell.source for cell in notebook.cells)):
        assert (FOLDER / link).exists(), link


@pytest.mark.parametrize("name", NOTEBOOKS)
def test_it_uses_the_public_interface_alone(name):
    public = {module.__name__: module.__all__ for module in (tpu_models, tpu_models.layers, weight_mapping)}
    for node in ast.walk(ast.parse("\n".join(cell.source for cell in code_cells(read(name))))):
        if isinstance(node, ast.ImportFrom) and node.module.split(".")[0] in (*public, "quantization"):
            assert {alias.name for alias in node.names} <= set(public.get(node.module, ()))
        if isinstance(node, ast.Attribute):
            assert not re.match("_[a-z]", node.attr)


def test_the_architecture_takes_under_80_lines():
    (cell,) = (
        cell for cell in read("06_architecture").cells if cell.metadata.get("tags") == ["architecture"]
    )
    assert "tm.register(" in cell.source and len(cell.source.splitlines()) < 80


@pytest.mark.slow
@pytest.mark.parametrize("name", NOTEBOOKS)
def test_it_runs_and_its_claims_hold(name, tmp_path, monkeypatch):
    from nbclient import NotebookClient

    monkeypatch.setenv("TPU_MODELS_SMALL", "1")
    monkeypatch.setenv(
        "PYTHONPATH", str(FOLDER.parent), prepend=os.pathsep if "PYTHONPATH" in os.environ else None
    )
    monkeypatch.delenv("XLA_FLAGS", raising=False)  # Those for tiny models make a real one slow.
    notebook = read(name)
    notebook.cells.append(nbformat.v4.new_code_cell(textwrap.dedent(CLAIMS[name])))
    NotebookClient(notebook, timeout=600, resources={"metadata": {"path": tmp_path}}).execute()
    assert any(
        "image/png" in shown.get("data", ()) for cell in code_cells(notebook) for shown in cell.outputs
    )
