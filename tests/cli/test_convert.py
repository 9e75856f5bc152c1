import json
import shutil
import signal
import subprocess
import sys

import pytest

from tests import families
from tests.checkpoints.folders import bits_of, config_of, differences
from tpu_models.checkpoints.load import load
from tpu_models.checkpoints.save import save
from tpu_models.cli.convert import convert, parse_size
from weight_mapping.errors import CheckpointError, ConfigError

KILL_AT_THE_NINTH_FILE = """
import itertools, os, signal
calls = itertools.count()
os.fsync = lambda _: next(calls) == 9 and os.kill(os.getpid(), signal.SIGKILL)
"""
NO_FILE_OVER_5000_BYTES = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000))"
# The peak that getrusage reports starts from that of the parent process.
PRINT_THE_PEAK = """
import atexit, re
atexit.register(lambda: print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]))
"""


def run(*arguments, first=""):
    script = f"{first}\nfrom tpu_models.cli import main\nmain()"
    command = [sys.executable, "-B", "-c", script, "convert", *arguments]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("text", "size"),
    [("2GiB", 2**31), ("1.5 gib", 3 * 2**29), ("800MB", 800_000_000), ("512M", 2**29), ("4096", 4096)],
)
def test_sizes(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize("text", ["", "lots", "-1GiB", "2GiBs", "1,5GB", "nan", "9" * 400, "0", "512"])
def test_a_wrong_limit_is_refused(text, tmp_path):
    with pytest.raises(ConfigError, match="memory"):
        convert(str(families.checkpoint("llama")), str(tmp_path), max_memory=text)


def test_a_small_limit_splits_tensors_and_changes_no_value(tmp_path, caplog):
    source = families.checkpoint("gpt-oss")
    convert(str(source), str(tmp_path / "orbax"), max_memory="1MiB")
    assert len(list((tmp_path / "orbax" / "params.layers.0.mlp.experts.up_proj.weight").glob("c.*"))) > 1
    assert "applies to tensors alone" in caplog.text
    convert(str(tmp_path / "orbax"), str(tmp_path / "back"), to="safetensors", max_memory="1MiB")
    assert not differences(bits_of(tmp_path / "back"), bits_of(source))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "status"),
    [(KILL_AT_THE_NINTH_FILE, -signal.SIGKILL), (NO_FILE_OVER_5000_BYTES, 2)],
    ids=["kill", "full"],
)
def test_the_same_command_finishes_what_was_cut_short(fault, status, tmp_path):
    source = families.checkpoint("deepseek")
    result = run(source, tmp_path / "orbax", first=fault)
    assert result.returncode == status and "Traceback" not in result.stderr
    with pytest.raises(CheckpointError, match="unfinished"):
        load(tmp_path / "orbax")
    result = run(source, tmp_path / "orbax")
    assert result.returncode == 0 and not result.stdout
    assert "Resuming" in result.stderr or status == 2
    assert not list(tmp_path.rglob("*.tmp"))
    convert(str(tmp_path / "orbax"), str(tmp_path / "back"), to="safetensors")
    assert not differences(bits_of(tmp_path / "back"), bits_of(source))


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_peak_memory_is_under_the_limit_and_does_not_grow_with_the_model(tmp_path):
    """Each stack of experts is 64 MiB, and the larger model 768 MiB."""
    sizes = {
        "hidden_size": 1024,
        "moe_intermediate_size": 512,
        "num_local_experts": 64,
        "num_experts": 64,
        "mlp_only_layers": [],
    }
    peaks = []
    for layers in (1, 4):
        (folder := tmp_path / str(layers)).mkdir()
        config = config_of(families.checkpoint("qwen3-moe")) | sizes | {"num_hidden_layers": layers}
        (folder / "config.json").write_text(json.dumps(config))
        save(load(folder, "bfloat16", weights="random"), folder / "source", "safetensors")
        result = run(folder / "source", folder / "orbax", "--max-memory", "400MiB", first=PRINT_THE_PEAK)
        assert result.returncode == 0, result.stderr
        peaks.append(int(result.stdout) / 1024)
        shutil.rmtree(folder)
    assert peaks[1] < min(400, peaks[0] + 30)
