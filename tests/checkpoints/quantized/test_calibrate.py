import re
import subprocess
import sys

import jax
import numpy as np
import pytest

import tpu_models as tm
from tests.families import checkpoint, make_reference, reference, reference_logits
from tests.quantization.checkpoints import TEXT, with_tokenizer
from tpu_models.checkpoints.convert import convert

HELD_OUT = np.array(
    [list(b"A letter from the lighthouse said that the keeper had taken up singing at night.")]
)
run = jax.jit(lambda model, tokens: model(tokens))
MEASURED = """
import atexit, re
from tpu_models.cli import main
atexit.register(lambda: print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]))
raise SystemExit(main())
"""


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text.txt").write_text(TEXT * 4)
    return tmp_path / "text.txt"


@pytest.mark.slow
def test_calibration_lowers_the_error_and_convert_equals_load(text, tmp_path):
    source = with_tokenizer("gpt-oss", tmp_path / "model")
    rounded, calibrated = (
        tm.load(source, quantization="int4:g32", calibration=file) for file in (None, text)
    )
    expected = reference_logits(reference("gpt-oss"), HELD_OUT)
    before, after = (np.median(np.abs(run(model, HELD_OUT) - expected)) for model in (rounded, calibrated))
    assert after < 0.8 * before
    assert calibrated.quantization.notes[-1].endswith("tokens, except for embed_tokens, lm_head")

    convert(source, tmp_path / "orbax", quantization="int4:g32", calibration=text)
    np.testing.assert_array_equal(run(tm.load(tmp_path / "orbax"), HELD_OUT), run(calibrated, HELD_OUT))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "Cannot read"),
        (b" \r\n", "holds no text"),
        (b"caf\xe9 au lait", "not UTF-8"),
        (b"a", "at least two"),
    ],
)
def test_an_unusable_text_is_refused(content, message, tmp_path):
    if content is not None:
        (tmp_path / "text.txt").write_bytes(content)
    with pytest.raises(tm.Error, match=message):
        tm.load(
            with_tokenizer("llama", tmp_path / "model"),
            quantization="int4",
            calibration=tmp_path / "text.txt",
        )


def test_calibration_needs_a_tokenizer(text):
    with pytest.raises(tm.Error, match="no tokenizer"):
        tm.load(checkpoint("llama"), quantization="int4", calibration=text)


def test_a_memory_limit_that_calibration_would_break_is_refused_first(text, tmp_path):
    source = with_tokenizer("llama", tmp_path / "model")
    with pytest.raises(tm.Error, match=r"Calibration needs up to .* --max-memory \d+MiB"):
        convert(source, tmp_path / "out", quantization="int4", calibration=text, max_memory=64 << 20)
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_calibration_stays_within_the_limit_that_it_asks_for(tmp_path):
    source = with_tokenizer("llama", tmp_path / "model")
    make_reference("llama", {"hidden_size": 256, "intermediate_size": 1536}).save_pretrained(source)
    (tmp_path / "text.txt").write_text(TEXT * 120)
    command = [sys.executable, "-c", MEASURED, "convert", source, tmp_path / "out", "--quantization", "int4"]
    command += ["--calibration", tmp_path / "text.txt", "--max-memory"]
    refusal = subprocess.run([*command, "500MiB"], capture_output=True, text=True)
    limit = int(re.search(r"(\d+)MiB", refusal.stderr)[1])
    done = subprocess.run([*command, f"{limit}MiB"], capture_output=True, text=True, check=True)
    assert limit / 2 < int(done.stdout) / 1024 <= limit
