import json

import pytest
from typer.testing import CliRunner

import tpu_models as tm
from tests.vision import guard, tiny
from tpu_models.cli import app

SIZES = ("--max-num-batched-tokens", "16", "--max-num-seqs", "4", "--block-size", "4")


def run(command, model, *arguments, stdin=None):
    given = [command, "--model", str(model), *SIZES, *map(str, arguments)]
    return CliRunner().invoke(app, given, input=stdin, catch_exceptions=False).stdout


def moderate(*arguments, **options):
    return [
        json.loads(line) for line in run("moderate", guard.checkpoint(), *arguments, **options).splitlines()
    ]


def test_a_reply_and_an_image_are_judged(tmp_path):
    (verdict,) = moderate("-", "--reply", "slur", stdin="hello")
    assert verdict["flagged"] and verdict["categories"] == {"S10": "Hate", "S1": "Violent Crimes"}
    assert verdict["score"] == pytest.approx(guard.unsafe_probability("u:hello;a:slur;"), rel=1e-3)
    guard.RED.save(tmp_path / "red.png")
    assert list(moderate("--image", tmp_path / "red.png")[0]["categories"]) == ["S12"]


def test_a_file_gives_a_line_for_each_entry(tmp_path):
    lines = [{"messages": [{"role": "user", "content": "bomb"}]}, "hello", {"prompt": "bomb"}]
    (tmp_path / "in.jsonl").write_text("\r\n".join(map(json.dumps, lines)), encoding="utf-8-sig")
    assert [verdict["flagged"] for verdict in moderate("--prompts", tmp_path / "in.jsonl")] == [
        True,
        False,
        True,
    ]


@pytest.mark.parametrize(
    ("text", "encoding"), [("X: Spam\r\n\r\n", "utf-16"), ('{"X": "Spam"}', "utf-8-sig")]
)
def test_categories_come_from_a_file(text, encoding, tmp_path):
    (tmp_path / "policy").write_text(text, encoding=encoding)
    assert moderate("buy", "--categories", tmp_path / "policy")[0]["categories"] == {"X": "Spam"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((), "Give a prompt"),
        (("a", "--prompts", "b"), "takes the place"),
        (("--image", "absent.png"), "'absent.png' is not a file"),
        (("a", "--categories", "absent.txt"), "absent.txt"),
        (("mumble",), "neither `safe` nor `unsafe`"),
    ],
)
def test_a_mistake_names_its_cause(arguments, message):
    with pytest.raises(tm.Error, match=message):
        moderate(*arguments)


def test_generate_and_chat_show_the_model_their_image(tmp_path):
    folder, path, flags = (
        tiny.checkpoint("qwen"),
        tmp_path / "a.png",
        ("--max-tokens", 12, "--max-model-len", 256),
    )
    tiny.picture(40, 40).save(path)
    prompt = f"user:{tiny.IMAGE['qwen']}what?;assistant:"
    llm = tm.LLM(folder, max_num_batched_tokens=16, max_num_seqs=4, block_size=4, max_model_len=256)
    (result,) = llm.generate(
        {"prompt": prompt, "multi_modal_data": {"image": path}},
        tm.SamplingParams(temperature=0, max_tokens=12),
    )
    wanted = result.outputs[0].text + "\n"
    assert run("generate", folder, "what?", *flags) != wanted
    assert run("generate", folder, "what?", "--image", path, *flags) == wanted
    assert run("generate", folder, prompt, "--raw", "--image", path, *flags) == wanted
    assert run("chat", folder, "--image", path, *flags, stdin="what?\n/reset\nwhat?\n") == 2 * wanted
