"""The engine's steps at real widths, lowered for real slices. That runs the kernels' own checks."""

import json
from dataclasses import replace

import jax
import pytest
from typer.testing import CliRunner

import tpu_models as tm
from tests.families import FAMILIES
from tests.kernels.tpu_backends import needs_tokamax
from tests.planning.configs import write
from tests.recorded import recorded
from tpu_models import models
from tpu_models.cli import app
from tpu_models.engine.device.encoder import Encoder
from tpu_models.engine.device.programs import programs
from tpu_models.engine.device.speculation.eagle import EagleProposer
from tpu_models.engine.device.weights import prepare
from tpu_models.engine.settings import Settings
from tpu_models.kernels.base import notice
from tpu_models.kernels.tpu import limits
from tpu_models.kernels.tpu.backend import TpuBackend
from tpu_models.layers import Init
from tpu_models.models.mtp import Predictor
from tpu_models.planning import slices, traces
from tpu_models.planning.deployment import Deployment, abstract_mesh
from tpu_models.planning.lowering import lower, lower_step, overflows

pytestmark = [pytest.mark.slow, needs_tokamax]

# Each replaces the size of that name in a family's tiny config, if it has one.
WIDE = {
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "intermediate_size_mlp": 16384,
    "moe_intermediate_size": 2048,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 131072,
    "sliding_window": 4096,
    "attention_chunk_size": 8192,
    "num_experts": 64,
    "num_local_experts": 16,
    "n_routed_experts": 64,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "vocab_size_per_layer_input": 128256,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 48,
    "shared_expert_intermediate_size": 512,
    "index_head_dim": 128,
    "index_n_heads": 64,
    "index_topk": 2048,
    "n_embd": 4096,
    "n_head": 32,
    "n_inner": 16384,
    "n_positions": 131072,
}


def lowered(folder, tpu, tokens, **sizes):
    target = slices.find(tpu)
    model = tm.load(folder, weights="abstract", dtype="bfloat16")
    mesh = abstract_mesh(model, target)
    backend = TpuBackend(chip=target.chip)
    step, _ = lower_step(Deployment.of(model, target, mesh, backend, Settings.of(**sizes)).fitted(), tokens)
    assert not step.problems
    return step


def plan(folder, *options):
    done = CliRunner().invoke(
        app, ["plan", str(folder), "--lower", "--json", *options], catch_exceptions=False
    )
    return json.loads(done.stdout)


def calls(kernels, *words):
    return sum(count for name, count in kernels.items() if name.startswith(words))


def widened(name, folder):
    config = json.loads((recorded(name)[0] / "config.json").read_text())
    config |= {key: size for key, size in WIDE.items() if config.get(key)}
    for layer in config.get("per_layer_config", {}).values():
        layer["head_dim"] = 512
    for factors in {"short_factor", "long_factor"} & config.get("rope_parameters", {}).keys():
        config["rope_parameters"][factors] *= 8
    (folder / "config.json").write_text(json.dumps(config))
    return config


@pytest.mark.parametrize("name", FAMILIES)
def test_every_family_lowers_at_a_real_width(name, tmp_path, caplog):
    notice.cache_clear()
    config = widened(name, tmp_path)
    step = lowered(tmp_path, "v6e-8", 2048)
    if "index_topk" in config:
        assert "needs a tpu7x" in caplog.text and "448 + 64" in caplog.text
        assert caplog.text.count("plain XLA") == 2
        return
    recurrent = config.get("layer_types", []).count("linear_attention")
    assert calls(step.kernels, "RPA", "MLA") >= (1 if recurrent else 2) and "plain XLA" not in caplog.text
    assert calls(step.kernels, "fused_conv1d_gdn") >= recurrent, step.kernels


@pytest.mark.parametrize("name", ["deepseek-ai--DeepSeek-V3.2", "zai-org--GLM-5"])
def test_the_indexer_of_a_published_model_lowers_at_its_whole_context(name, published, tmp_path, caplog):
    notice.cache_clear()
    config = json.loads((published / name / "config.json").read_text()) | {"num_hidden_layers": 2}
    (tmp_path / "config.json").write_text(json.dumps(config))
    found = plan(tmp_path, "--tpu", "tpu7x-8", "--kv-cache-dtype", "fp8")
    assert found["fits"] and "indexer runs on plain XLA" not in caplog.text
    for step in found["lowered"].values():
        assert calls(step["kernels"], "StreamIdx") >= 4 and not step["problems"], step


@pytest.mark.parametrize(
    ("name", "tpu", "kernel"),
    [
        ("deepseek", "v6e-8", "MLA"),
        ("glm4-moe", "v5p-8", "RPA"),
        ("qwen3.5-moe", "v6e-4", "RPA"),
        ("deepseek-v3.2", "tpu7x-8", "StreamIdx"),
    ],
)
def test_drafting_with_a_prediction_layer_lowers(name, tpu, kernel, tmp_path):
    """The step that verifies, and the draft's two: over that step's tokens, and on from them."""
    widened(name, tmp_path)
    target, model = slices.find(tpu), tm.load(tmp_path, weights="abstract", dtype="bfloat16")
    mesh, backend = abstract_mesh(model, target), TpuBackend(chip=target.chip)
    sizes = {"max_num_seqs": 16, "kv_cache_dtype": "fp8" if kernel == "StreamIdx" else "auto"}
    settings = replace(Settings.of(max_model_len=8192, **sizes), max_drafts=3, lookahead=3)
    served = Deployment.of(model, target, mesh, backend, settings).fitted()
    prediction = models.find(model.origin.config).prediction
    draft = prepare(Predictor(model.config, Init(model.embed_tokens.dtype), prediction), backend, mesh)
    proposer = EagleProposer(served.model, draft, backend, mesh, 3)
    pools = proposer.abstract_pools(257, served.settings)
    _, batch = served.batch(64)
    weights, structure = jax.tree.flatten(served.model)

    def result(program, *arguments):
        jaxpr, _ = lower(program, arguments, mesh)
        kernels = traces.kernels(jaxpr)
        assert any(each.startswith(kernel) for each in kernels) and not overflows(kernels, target.chip)
        with jax.sharding.use_abstract_mesh(mesh):
            return jax.eval_shape(program, *arguments)[0]

    forward = programs(structure, backend, served.layout, mesh, draft.taps).forward
    _, tapped = result(forward, weights, served.pools(), batch)
    states = result(proposer.programs.extend, proposer.weights, pools, batch, tapped)
    guesses = result(proposer.programs.chain, proposer.weights, pools, batch, states, 3)
    assert (tapped.shape, guesses.shape) == ((len(batch.tokens), 4096), (3, len(batch.tokens)))


@pytest.mark.parametrize("name", ["llama", "qwen2", "qwen3-moe", "deepseek", "gpt-oss"])
def test_the_tiny_engines_of_the_tests_on_a_tpu_lower(name):
    step = lowered(recorded(name)[0], "v6e-1", 16, max_num_seqs=4, max_num_batched_tokens=16)
    assert calls(step.kernels, "RPA", "MLA") == 4


@pytest.mark.parametrize(
    ("name", "options", "experts"),
    [
        ("kimi-k2", "--tpu v6e-64 --mesh expert=8,model=8", 1),  # Eight latent heads on a device.
        ("r1", "--tpu v6e-32 --mesh model=32 --max-num-seqs 512", 1),  # Four, and a table of 1.25 MiB.
        ("llama2-7b", "--tpu v5p-8 --mesh model=1", 0),  # 32 key heads in 64 MiB.
        ("gpt-oss-120b", "--tpu tpu7x-8", 2),
        ("qwen3-8b", "--tpu v5e-4 --quantization int4 --kv-cache-dtype fp8", 0),
    ],
)
def test_the_command_lowers_both_steps(name, options, experts, tmp_path):
    dump = tmp_path / "step.hlo"
    found = plan(write(tmp_path, name, num_hidden_layers=2), *options.split(), "--dump-hlo", str(dump))
    assert found["fits"] and list(found["lowered"]) == ["decode", "prefill"]
    for step in found["lowered"].values():
        assert calls(step["kernels"], "RPA", "MLA") == 4 and calls(step["kernels"], "gmm") == 3 * experts
        assert 0 < step["scalar_memory_bytes"] <= 2**20 and not step["problems"]
    assert "tpu_custom_call" in dump.read_text()
    if "deepseek" in (tmp_path / "config.json").read_text():
        assert calls(found["lowered"]["prefill"]["kernels"], "latent_prefill") == 2
    if name == "kimi-k2":
        assert {"all-to-all", "all-reduce"} == found["lowered"]["decode"]["collectives"].keys()


def test_tiles_and_tables_that_overflow_are_reported(tmp_path, monkeypatch):
    """With tokamax's own tiles for 32 key heads, and with a latent page table in one piece."""
    monkeypatch.setattr(limits, "_SHARE", 100)
    monkeypatch.setattr(limits, "LATENT_TABLE", 2**30)
    sizes = ["--max-num-seqs", "512", "--max-num-batched-tokens", "512"]
    found = plan(write(tmp_path, "llama2-7b", num_hidden_layers=1), "--tpu", "v6e-1", *sizes)
    decode = found["lowered"]["decode"]
    assert not found["fits"] and "vector memory" in decode["problems"][0]
    assert decode["vector_memory_bytes"] > 3 * 8 * 512 * 33 * 128 * 4
    found = plan(write(tmp_path, "r1", num_hidden_layers=1), "--tpu", "v6e-4", *sizes)
    assert not found["fits"] and "scalar memory" in found["lowered"]["decode"]["problems"][0]


def test_a_step_with_an_image_that_sees_both_ways_lowers(published, tmp_path):
    config = json.loads((published / "google--gemma-4-26B-A4B" / "config.json").read_text())
    config["text_config"]["num_hidden_layers"] = 2
    (tmp_path / "config.json").write_text(json.dumps(config))
    target, model = slices.find("v6e-4"), tm.load(tmp_path, weights="abstract")
    mesh = abstract_mesh(model, target)
    deployment = Deployment.of(model, target, mesh, TpuBackend(chip=target.chip), Settings.of()).fitted()
    encoder = Encoder(model.processor(None, None), mesh)
    encoder.set_model(deployment.model, [])
    arguments = (
        jax.tree.leaves(deployment.model),
        deployment.pools(),
        encoder.blank(deployment.batch(512)[1]),
    )
    jaxpr, _ = lower(deployment.programs().forward, arguments, mesh)
    assert calls({name: kernel.calls for name, kernel in traces.kernels(jaxpr).items()}, "RPA") == 4
