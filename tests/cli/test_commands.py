"""`generate`, `chat`, `bench` and `verify`, through the command's own entry point."""

import copy
import io
import json
import logging
import random
import re
import subprocess
import sys

import pytest

import tpu_models as tm
from tests.families import checkpoint, reference_logits
from tests.texts import BOS, byte_tokenizer, copy_of, text_checkpoint, text_reference
from tpu_models import cli, models
from tpu_models.cli.prompt_files import read_prompts
from tpu_models.layers import norm


@pytest.fixture
def run(monkeypatch, capsys):
    def run(*arguments, stdin=""):
        monkeypatch.setattr(sys, "argv", ["tpu-models", *map(str, arguments)])
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin.encode())))
        monkeypatch.setattr(logging.getLogger("tpu_models"), "handlers", [])
        capsys.readouterr()
        with pytest.raises(SystemExit) as ended:
            cli.main()
        return ended.value.code, *capsys.readouterr()

    return run


def flags():
    sizes = "--max-num-seqs 4 --max-num-batched-tokens 16 --block-size 4 --max-model-len 96 --num-blocks 24"
    return ["--model", text_checkpoint(), "--max-tokens", 4, *sizes.split()]


def answer(prompt, model=None):
    tokens = [BOS, *prompt.encode()]
    for _ in range(4):
        tokens.append(reference_logits(model or text_reference(), [tokens])[0, -1].argmax())
    return byte_tokenizer().decode(tokens[-4:], skip_special_tokens=True)


def test_generate_is_greedy_and_writes_only_the_answer_to_stdout(run):
    assert run("generate", "[b]Hi", *flags())[:2] == (0, answer("user:[b]Hi;assistant:") + "\n")
    assert run("generate", "--raw", "-", *flags(), stdin="Hi")[:2] == (0, answer("Hi") + "\n")


def test_generate_answers_a_file_in_order(run, tmp_path):
    lines = [
        '"a"',
        '{"messages": [{"role": "x", "content": "b"}]}',
        "",
        f'{{"prompt_token_ids": [{BOS}, 99]}}',
    ]
    (tmp_path / "in.jsonl").write_text("\r\n".join(lines), encoding="utf-16")
    status, out, _ = run("generate", "--prompts", tmp_path / "in.jsonl", *flags())
    texts = [json.loads(line)["text"] for line in out.split("\n")[:-1]]
    assert (status, texts) == (0, [answer("user:a;assistant:"), answer("x:b;assistant:"), answer("c")])


def test_generate_ends_a_turn_where_the_template_does(run, tmp_path):
    """The configs and the tokenizer name another end token, as after tuning a base model for chat."""
    model = copy.deepcopy(text_reference())
    prompt = [[*b"a", BOS]]
    head = model.lm_head.weight.data
    head[BOS] = 2 * head[reference_logits(model, prompt)[0, -1].argmax()]
    assert reference_logits(model, prompt)[0, -1].argmax() == BOS
    model.save_pretrained(folder := copy_of(text_checkpoint(), tmp_path))
    (folder / "chat_template.jinja").write_text("{% for m in messages %}{{ m.content }}<s>{% endfor %}")
    (tmp_path / "in.txt").write_text("a")
    arguments = ["generate", "--prompts", tmp_path / "in.txt", *flags(), "--model", folder]
    assert json.loads(run(*arguments)[1])["token_ids"] == [BOS]
    assert len(json.loads(run(*arguments, "--ignore-eos")[1])["token_ids"]) == 4


def test_chat_remembers_until_reset_and_survives_a_long_line(run):
    status, out, err = run("chat", *flags(), stdin=f"a\n{'x' * 99}\nb\n/reset\na\n")
    first = answer("user:a;assistant:")
    assert (status, out) == (
        0,
        f"{first}\n{answer(f'user:a;assistant:{first};user:b;assistant:')}\n{first}\n",
    )
    assert "too long" in err


def test_bench(run):
    status, out, _ = run("bench", *flags()[1:], "--repeats", 1, "--batch", 2, "--context", 9, "--json")
    speeds = json.loads(out)["tokens_per_second"]
    assert status == 0 and list(speeds) == ["prefill 95", "decode batch 2"] and min(speeds.values()) > 0


@pytest.mark.slow
@pytest.mark.parametrize(("backend", "part"), [("xla", b"self_attn"), ("cpu", b"fused")])
def test_bench_writes_a_trace_that_names_the_layers(tmp_path, backend, part):
    options = [*flags()[1:], *f"--repeats 1 --batch 1 --prompt-tokens 1 --backend {backend}".split()]
    options += ["--profile", tmp_path / "new"]
    subprocess.run([sys.executable, "-m", "tpu_models", "bench", *map(str, options)], check=True)
    (trace,) = tmp_path.rglob("*.xplane.pb")
    assert re.search(rb"layers\.1/[\w()/]*" + part + b"/", trace.read_bytes())


def test_generate_sizes_the_slots_for_its_adapter(run, tmp_path):
    import peft
    import torch

    torch.manual_seed(0)
    config = peft.LoraConfig(r=3, lora_alpha=64, target_modules=["up_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(copy.deepcopy(text_reference()), config)
    adapted.save_pretrained(tmp_path)
    assert answer("Hi", adapted) != answer("Hi")
    assert run("generate", "--raw", "Hi", "--lora", tmp_path, *flags())[:2] == (
        0,
        answer("Hi", adapted) + "\n",
    )


def test_a_users_file_registers_an_architecture_for_any_command(run, tmp_path, monkeypatch):
    monkeypatch.setattr(models, "_KNOWN", copy.copy(models._KNOWN))
    folder = copy_of(text_checkpoint(), tmp_path)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(
        json.dumps(config | {"architectures": ["Mine"], "model_type": "mine"})
    )
    (tmp_path / "my model.py").write_text(
        "import dataclasses, tpu_models\nfrom tpu_models.models.llama import LLAMA\n"
        "tpu_models.register(dataclasses.replace(LLAMA, names=('Mine',)))"
    )
    assert run("inspect", folder)[0] == 2
    assert run("--import", tmp_path / "my model.py", "inspect", folder)[0] == 0
    for missing in ("absent.py", "absent_module"):
        status, _, error = run("--import", missing, "inspect", folder)
        assert status == 2 and missing in error


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "tpu_models", "generate", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "Sampling:" in done.stdout and not re.search(r"\| +(jax|numpy|rich)\n", done.stderr)


def test_verify_passes_and_finds_a_planted_fault(run, monkeypatch):
    status, out, _ = run("verify", checkpoint("llama"), "--tokens", 8)
    assert status == 0 and "layers.1" in out
    right = norm.unit_rms
    monkeypatch.setattr(norm, "unit_rms", lambda x, eps: right(x, eps) * 1.01)
    status, out, _ = run("verify", checkpoint("llama"), "--tokens", 8)
    assert status == 1 and "first difference is in layers.0" in out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "either a prompt or --prompts"),
        ([""], "empty"),
        (["Hi", "--temperature", -1], "temperature"),
        (["Hi", "--mesh", "four"], "--mesh"),
        (["Hi", "--dtype", "int3"], "int3"),
        (["--prompts", "absent.txt"], "absent.txt"),
    ],
)
def test_a_mistake_exits_with_status_2(run, arguments, message):
    status, out, err = run("generate", *arguments, *flags())
    assert (status, out) == (2, "") and message in err and "Traceback" not in err


@pytest.mark.parametrize("seed", range(30))
def test_prompt_files_round_trip_as_editors_save_them(seed, tmp_path):
    rng = random.Random(seed)
    prompts = ["".join(rng.choices('ab {}[]"\\é🙂\u2028', k=rng.randint(0, 9))) + "?" for _ in range(4)]
    as_json = rng.random() < 0.5
    lines = (
        [json.dumps({"id": 1, "prompt": text}, ensure_ascii=False) for text in prompts]
        if as_json
        else prompts
    )
    ending = rng.choice(["\n", "\r\n", "\n\n"])
    text = ending.join(lines) + rng.choice(["", ending])
    (tmp_path / "p.txt").write_bytes(text.encode(rng.choice(["utf-8", "utf-8-sig", "utf-16"])))
    assert read_prompts(str(tmp_path / "p.txt")) == prompts


@pytest.mark.parametrize(
    "line",
    ["{", "[" * 10**5, "3", '{"text": "a"}', '{"prompt": ""}', '{"prompt": "a", "seed": 1}'],
    ids=range(6),
)
def test_a_bad_json_line_is_named(line, tmp_path):
    (tmp_path / "p.jsonl").write_text(f'"fine"\n{line}\n')
    with pytest.raises(tm.Error, match="line 2"):
        read_prompts(str(tmp_path / "p.jsonl"))


def test_help_needs_no_jax():
    script = "import sys; sys.modules['jax'] = sys.modules['numpy'] = None; import tpu_models.__main__"
    assert "generate" in subprocess.check_output([sys.executable, "-c", script, "--help"], text=True)


def test_a_script_that_hides_our_package_is_named(tmp_path):
    (tmp_path / "quantization.py").write_text("import tpu_models")
    done = subprocess.run([sys.executable, tmp_path / "quantization.py"], capture_output=True, text=True)
    assert "quantization.py hides the `quantization` package" in done.stderr
