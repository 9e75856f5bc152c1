import json
import re

import numpy as np
import pytest
from typer.testing import CliRunner

import tpu_models as tm
from tests.families import FAMILIES, log_softmax, make_reference, reference, reference_logits
from tests.quantization.checkpoints import TEXT, with_tokenizer
from tpu_models.cli import app

WINDOWS = np.array(list(TEXT[:64].encode())).reshape(2, 32)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("perplexity")
    with_tokenizer("qwen3", folder / "model")
    with_tokenizer("llama", folder / "other")
    (folder / "text.txt").write_text(TEXT, encoding="utf-16")
    return folder


def run(folder, *flags):
    arguments = [folder / "model", "--text", folder / "text.txt", "--context", 32, "--max-tokens", 64, *flags]
    return CliRunner().invoke(app, ["perplexity", *map(str, arguments)], catch_exceptions=False).stdout


@pytest.mark.parametrize(
    "flags", [[], pytest.param(["--dense"], marks=pytest.mark.slow)], ids=["engine", "dense"]
)
def test_figures_equal_those_of_transformers(folder, flags):
    ours, theirs = (
        log_softmax(reference_logits(reference(name), WINDOWS))[:, :-1] for name in ("qwen3", "llama")
    )
    losses = [-np.take_along_axis(each, WINDOWS[:, 1:, None], -1).mean() for each in (ours, theirs)]
    expected = {
        "tokens": 62,
        "perplexity": np.exp(losses[0]),
        "against_perplexity": np.exp(losses[1]),
        "kl": (np.exp(theirs) * (theirs - ours)).sum(-1).mean(),
        "top1_agreement": (ours.argmax(-1) == theirs.argmax(-1)).mean(),
    }
    assert json.loads(run(folder, "--against", folder / "other", "--json", *flags)) == pytest.approx(
        expected, rel=1e-4
    )


@pytest.mark.slow
def test_the_dense_pass_takes_overrides(folder):
    kind, settings = FAMILIES["qwen3"]
    scores = log_softmax(reference_logits(make_reference(kind, settings | {"rms_norm_eps": 0.1}), WINDOWS))
    loss = -np.take_along_axis(scores[:, :-1], WINDOWS[:, 1:, None], -1).mean()
    found = json.loads(run(folder, "--dense", "--json", "--hf-overrides", '{"rms_norm_eps": 0.1}'))
    assert found["perplexity"] == pytest.approx(np.exp(loss), rel=1e-4)


@pytest.mark.slow
def test_a_recipe_applies_to_the_first_model_alone(folder):
    outputs = (
        run(folder, "--against", folder / "model", "--quantization", name)
        for name in ("int8:g32", "int4:g32")
    )
    fine, coarse = (float(re.search(r"KL +(\S+)", output)[1]) for output in outputs)
    assert 0 < 20 * fine < coarse


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--text", "absent.txt"], "Cannot read absent.txt"),
        (["--against-dtype", "float32"], "needs --against"),
        (["--dense", "--kv-cache-dtype", "int8"], "runs no engine"),
        (["--dense", "--context", "4096"], "longest sequence is 128"),
        (["--dense", "--mesh", "data=1", "--tensor-parallel-size", "1"], "not both"),
        (["--quantization", "int9"], "did you mean int"),
    ],
)
def test_mistakes_are_named(folder, flags, message):
    with pytest.raises(tm.Error, match=message):
        run(folder, *flags)


def test_different_tokenizers_are_refused(folder, tmp_path):
    file = with_tokenizer("llama", tmp_path / "other") / "tokenizer.json"
    file.write_text(file.read_text().replace('"a": 97', '"a": 98').replace('"b": 98', '"b": 97'))
    with pytest.raises(tm.Error, match="different tokenizers"):
        run(folder, "--against", tmp_path / "other")
