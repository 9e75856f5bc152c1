"""Multi-token prediction, against PyTorch: equations 21 to 23 of arXiv 2412.19437, around a block."""

import functools
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file

import tpu_models as tm
from tests import families
from tests.families import FAMILIES, checkpoint, random_tokens, reference, reference_logits
from tests.quantization.published import FORMATS
from tpu_models.checkpoints.convert import convert
from tpu_models.checkpoints.formats.mtp import open_predictor
from tpu_models.checkpoints.to_device import fill, to_device
from tpu_models.engine.device.speculation.eagle import EagleProposer
from tpu_models.layers.passes import DensePass
from weight_mapping import safetensors
from weight_mapping.tensor import InMemory

NAMES = ["qwen3.5", "deepseek", "glm4-moe", "qwen3-next", "qwen3.5-moe", "deepseek-v3.2", "glm5"]
SIZES = {"block_size": 4, "max_model_len": 64, "max_num_seqs": 2, "max_num_batched_tokens": 12}
MTP = {"method": "mtp", "num_speculative_tokens": 3}


def each(*quick):
    return pytest.mark.parametrize(
        "name", [pytest.param(name, marks=() if name in quick else pytest.mark.slow) for name in NAMES]
    )


class Published:
    """A family's checkpoint with a prediction layer. A model of one layer is its block and its last norm."""

    def __init__(self, name):
        kind, settings = FAMILIES[name]
        self.target, self.is_qwen = reference(name), name.startswith("qwen")
        one = {"layer_types": ["full_attention"]}
        one = one if self.is_qwen else {"first_k_dense_replace": 0, "indexer_types": ["full"]}
        self.block = families.make_reference(kind, settings | one | {"num_hidden_layers": 1}, seed=1)
        self.gains = torch.rand(2, 64) + 0.5
        self.joining = torch.randn(64, 128) * 0.12
        self.folder = families.scratch_folder(name)
        self.block.save_pretrained(self.folder)
        inner = load_file(self.folder / "model.safetensors")
        shutil.copytree(checkpoint(name), self.folder, dirs_exist_ok=True)
        self.tensors = load_file(self.folder / "model.safetensors")
        last = f"model.layers.{self.target.config.num_hidden_layers}."
        if self.is_qwen:
            names = ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc", "norm")
            names, last = [f"mtp.{name}.weight" for name in names], "mtp.layers.0."
        else:
            names = [f"{last}{name}.weight" for name in ("enorm", "hnorm", "eh_proj", "shared_head.norm")]
            self.tensors[f"{last}embed_tokens.weight"] = self.tensors["model.embed_tokens.weight"]
            self.tensors[f"{last}shared_head.head.weight"] = self.tensors["lm_head.weight"]
        outer = (*(self.gains - int(self.is_qwen)), self.joining, self.block.model.norm.weight)
        self.tensors |= {name: x.detach().numpy() for name, x in zip(names, outer, strict=True)}
        self.tensors |= {
            last + key.split("layers.0.")[1]: x for key, x in inner.items() if "layers.0." in key
        }
        save_file(self.tensors, self.folder / "model.safetensors")

    @torch.no_grad()
    def logits(self, tokens, depth):
        """For each of `tokens[1:]`, those of the token after it. Then those of further greedy guesses."""
        tokens = torch.tensor([tokens])
        hidden = self.target.model(tokens[:, :-1], use_cache=False).last_hidden_state
        for _ in range(depth):
            pair = (self.target.model.embed_tokens(tokens[:, 1:]), hidden)
            normed = [
                torch.rms_norm(x, [64], gain, self.target.config.rms_norm_eps)
                for x, gain in zip(pair, self.gains, strict=True)
            ]
            states = self.block.model(inputs_embeds=torch.cat(normed, -1) @ self.joining.T, use_cache=False)
            logits = self.target.lm_head(states.last_hidden_state)
            tokens = torch.cat([tokens, logits[:, -1:].argmax(-1)], 1)
            hidden = torch.cat([hidden, states.last_hidden_state[:, -1:]], 1)
        return logits[0].numpy()


published_with_mtp = functools.cache(Published)


def dense_logits(folder, tokens):
    target = tm.load(folder, dtype="float32")
    draft = fill(open_predictor(target), lambda _, variable, weight: to_device(weight, variable.spec, None))

    @jax.jit
    def logits(target, draft):
        hidden = target(tokens[:, :-1], readout="hidden")
        return target.logits(
            draft.step(target.embed(tokens[:, 1:]), hidden, DensePass.of(hidden.shape[:2]))[0]
        )

    return logits(target, draft)[0]


@each("deepseek")
def test_logits_equal_pytorch(name):
    source, tokens = published_with_mtp(name), random_tokens(1, 30)
    np.testing.assert_allclose(
        dense_logits(source.folder, tokens), source.logits(tokens[0].tolist(), 1), atol=1e-4
    )


@each("qwen3.5")
def test_the_engine_drafts_what_pytorch_does_and_gives_the_targets_text(name, monkeypatch):
    check_drafts(name, monkeypatch)


@pytest.mark.slow
def test_on_a_mesh():
    command = [sys.executable, "-m", "pytest", "-q", Path(__file__).with_name("mtp_on_a_mesh.py")]
    done = subprocess.run(
        command, env=os.environ | {"JAX_NUM_CPU_DEVICES": "4"}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout[-4000:]


def check_drafts(name, monkeypatch, **options):
    """Under chunked prefill, after rejected drafts, and the second time from the prefix cache."""
    source, seen, reveal = published_with_mtp(name), [], EagleProposer.reveal

    def spy(self):
        drafts = reveal(self)
        seen.extend((list(request.tokens), guesses) for request, guesses in drafts.items())
        return drafts

    monkeypatch.setattr(EagleProposer, "reveal", spy)
    llm = tm.LLM(source.folder, speculative_config=MTP, **SIZES, **options)
    prompts = [random_tokens(n, seed=n).tolist() for n in (3, 22)]
    for _ in range(2):
        results = llm.generate(
            [{"prompt_token_ids": x} for x in prompts], tm.SamplingParams(temperature=0, max_tokens=8)
        )
        for prompt, result in zip(prompts, results, strict=True):
            tokens = result.outputs[0].token_ids
            assert (
                tokens
                == reference_logits(source.target, [prompt + tokens])[0, len(prompt) - 1 : -1]
                .argmax(-1)
                .tolist()
            )
    assert len(seen) > 16 and llm.stats()["cached_tokens"] == 20
    for tokens, guesses in seen:
        assert guesses == source.logits(tokens, 3)[-3:].argmax(-1).tolist()
    return llm


@pytest.mark.slow
def test_a_quantized_layer_loads_also_from_orbax(tmp_path):
    source, tokens, rng = published_with_mtp("deepseek"), random_tokens(1, 12), np.random.default_rng(0)
    settings, write = FORMATS["fp8-24x32-bf16"]
    stored, floats = {}, dict(source.tensors)
    for name, tensor in source.tensors.items():
        parts = {name: tensor}
        if "_proj" in name and "eh_proj" not in name:
            parts, floats[name] = write(rng, name, tensor.shape)
        stored |= parts
    quantized, decoded = (shutil.copytree(source.folder, tmp_path / name) for name in ("fp8", "decoded"))
    save_file({name: np.ascontiguousarray(x) for name, x in floats.items()}, decoded / "model.safetensors")
    with (quantized / "model.safetensors").open("wb") as file:
        file.writelines(safetensors.encode({name: InMemory(x) for name, x in stored.items()}))
    config = json.loads((quantized / "config.json").read_text()) | {"quantization_config": settings}
    (quantized / "config.json").write_text(json.dumps(config))
    convert(quantized, tmp_path / "orbax")
    expected = dense_logits(decoded, tokens)
    for folder in (quantized, tmp_path / "orbax"):
        np.testing.assert_allclose(dense_logits(folder, tokens), expected, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("loading", [{"dtype": "bfloat16"}, {"weights": "random"}, None], ids=str)
def test_it_drafts_in_bfloat16_with_random_weights_and_for_a_loaded_model(loading):
    folder = published_with_mtp("qwen3.5-moe").folder
    llm = tm.LLM(folder if loading else tm.load(folder), speculative_config=MTP, **SIZES | (loading or {}))
    llm.generate({"prompt_token_ids": [1, 2, 3]}, tm.SamplingParams(temperature=0, max_tokens=8))
    assert llm.stats()["drafted_tokens"] > 0


@pytest.mark.parametrize(
    ("name", "message"),
    [("llama", "has no multi-token"), ("qwen3.5", "holds no multi-token"), ("deepseek", "holds no")],
)
def test_a_checkpoint_without_the_layer_is_refused(name, message):
    with pytest.raises(tm.Error, match=message):
        tm.LLM(checkpoint(name), speculative_config={"method": "mtp"})
