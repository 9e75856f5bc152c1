import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tpu_models import dependencies

ROOT = Path(__file__).parents[1]


def locked(python):
    lines = (ROOT / "requirements" / "lock.txt").read_text().splitlines()
    pins = [Requirement(line) for line in lines if line and not line.startswith("#")]
    return {pin.name: str(pin.specifier).removeprefix("==") for pin in pins if applies(pin, python)}


def applies(requirement, python):
    environment = {"python_version": python, "python_full_version": f"{python}.9"}
    return requirement.marker is None or requirement.marker.evaluate(environment)


@pytest.mark.parametrize("python", ["3.11", "3.12", "3.13"])
def test_the_lock_pins_every_dependency_within_its_range(python):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = [each for extra in project["optional-dependencies"].values() for each in extra]
    pins = locked(python)
    for requirement in map(Requirement, project["dependencies"] + extras):
        if requirement.name != "tpu-models" and applies(requirement, python):
            assert pins[canonicalize_name(requirement.name)] in requirement.specifier, requirement


def test_the_advised_versions_are_the_locked_ones():
    assert dependencies.TESTED.items() <= locked("{}.{}".format(*sys.version_info)).items()


@pytest.mark.parametrize(
    ("broken", "arguments", "status"),
    [
        ("jax", ["-c", "import tpu_models as tm; tm.LLM"], 1),
        ("flax", ["-c", "from tpu_models.layers import Block"], 1),
        ("flax", ["-m", "tpu_models", "generate", "Hi", "--model", "."], 2),
    ],
)
def test_a_broken_library_names_the_versions_that_work(tmp_path, monkeypatch, broken, arguments, status):
    (tmp_path / f"{broken}.py").write_text("from os import _registry")
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    done = subprocess.run([sys.executable, *arguments], cwd=tmp_path, capture_output=True, text=True)
    last = done.stderr.splitlines()[-1]
    assert done.returncode == status and "_registry" in last
    assert f"pip install jax=={dependencies.TESTED['jax']}" in last
    assert status == 1 or "Traceback" not in done.stderr
