"""Embeddings against sentence-transformers, and scores against transformers."""

import copy
import functools
import json
import shutil

import jax
import numpy as np
import pytest
import tokenizers
import torch
import transformers

import tpu_models as tm
from tests.checkpoints.folders import bits_of, differences
from tests.families import make_reference, scratch_folder
from tests.server.servers import refusal, serving
from tests.texts import EOS, byte_tokenizer, text_checkpoint
from tpu_models.checkpoints.convert import convert

SIZES = {"max_num_seqs": 4, "max_num_batched_tokens": 16, "block_size": 4, "max_model_len": 64}
TEXTS = ["A lock lifts a boat without a pump.", "A lock lifts a boat, slowly. ", "Tide", "x" * 63]
QUERY = "Query: "


def save_tokenizer(folder):
    """Like Qwen3-Embedding's, it closes each text with an end token."""
    tokenizer = copy.deepcopy(byte_tokenizer())
    closing = tokenizers.processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", EOS)])
    tokenizer.backend_tokenizer.post_processor = closing
    tokenizer.pad_token = "</s>"
    tokenizer.save_pretrained(folder)


def edit(path, **values):
    path.write_text(json.dumps(json.loads(path.read_text()) | values))


@functools.cache
def embedder(mode="lasttoken"):
    """Laid out as Qwen3-Embedding-8B is: a language model's config, with neither its head nor its prefix."""
    folder = scratch_folder("embedder")
    settings = {"vocab_size": 258, "head_dim": 16, "tie_word_embeddings": False}
    make_reference("qwen3", settings).model.save_pretrained(folder)
    edit(folder / "config.json", architectures=["Qwen3ForCausalLM"])
    save_tokenizer(folder)
    kinds = ["Transformer", "Pooling", "Normalize"][: 3 if mode == "lasttoken" else 2]
    modules = [
        {
            "idx": i,
            "name": str(i),
            "path": f"{i}_{x}" if i else "",
            "type": f"sentence_transformers.models.{x}",
        }
        for i, x in enumerate(kinds)
    ]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "1_Pooling").mkdir()
    pooling = {
        f"pooling_mode_{x}": x == mode for x in ("cls_token", "mean_tokens", "max_tokens", "lasttoken")
    }
    (folder / "1_Pooling/config.json").write_text(json.dumps({"word_embedding_dimension": 64, **pooling}))
    (folder / "config_sentence_transformers.json").write_text(json.dumps({"prompts": {"query": QUERY}}))
    return folder


def sentence_model(folder):
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(str(folder), device="cpu", local_files_only=True)


@functools.cache
def engine(folder):
    return tm.LLM(folder, **SIZES)


def vectors(llm, prompts=TEXTS, **options):
    return np.array([result.outputs.embedding for result in llm.embed(prompts, **options)])


@pytest.mark.parametrize("mode", ["lasttoken", "mean_tokens", "cls_token"])
def test_embeddings_equal_sentence_transformers_in_chunks_and_from_the_cache(mode):
    llm, expected = engine(embedder(mode)), sentence_model(embedder(mode)).encode(TEXTS)
    for _ in range(2):
        np.testing.assert_allclose(vectors(llm), expected, atol=1e-4)
    assert (llm.embed(TEXTS[0])[0].num_cached_tokens > 0) == (mode == "lasttoken")
    assert llm.stats()["used_pages"] == 0


def test_named_prompts_dimensions_and_truncation():
    llm, reference = engine(embedder()), sentence_model(embedder())
    expected = reference.encode(TEXTS[:3], prompt_name="query", truncate_dim=24, normalize_embeddings=True)
    np.testing.assert_allclose(
        vectors(llm, TEXTS[:3], prompt_name="query", dimensions=24), expected, atol=1e-4
    )
    reference.max_seq_length = 9
    texts = [*TEXTS, "y" * 10_000]
    np.testing.assert_allclose(
        vectors(llm, texts, truncate_prompt_tokens=9), reference.encode(texts), atol=1e-4
    )


def test_what_sentence_transformers_saves_loads_and_survives_orbax(tmp_path):
    from sentence_transformers import SentenceTransformer

    body = tmp_path / "body"
    shutil.copytree(embedder(), body, ignore=shutil.ignore_patterns("modules.json", "*sentence*", "1_*"))
    edit(body / "config.json", architectures=["Qwen3Model"])
    SentenceTransformer(str(body), device="cpu", local_files_only=True).save(str(tmp_path / "saved"))
    convert(tmp_path / "saved", tmp_path / "orbax")
    convert(tmp_path / "orbax", tmp_path / "back", format="safetensors")
    assert not differences(bits_of(tmp_path / "back"), bits_of(tmp_path / "saved"))
    expected = sentence_model(tmp_path / "back").encode(TEXTS[:3])
    np.testing.assert_allclose(vectors(tm.LLM(tmp_path / "orbax", **SIZES), TEXTS[:3]), expected, atol=1e-4)


def test_a_language_model_embeds_as_it_is_told_and_counts_no_token_twice_after_a_preemption():
    pooling = {"pooling_type": "MEAN", "normalize": False}
    llm = tm.LLM(text_checkpoint(), pooler_config=pooling, **SIZES | {"num_blocks": 17})
    growing = llm.frontend.prepare("a", tm.SamplingParams(max_tokens=12, ignore_eos=True))
    (pooled,) = llm.frontend.prepare_pooled(["x" * 62], "embed")
    handles = [llm.engine.add(growing), llm.engine.add(pooled)]
    deltas = {delta.handle: delta for some in llm.engine.run(handles) for delta in some}
    assert llm.stats()["preemptions"]
    body = transformers.AutoModel.from_pretrained(text_checkpoint())
    expected = body(torch.tensor([pooled.tokens])).last_hidden_state[0].mean(0).detach()
    np.testing.assert_allclose(llm.frontend.pooler.embedding(deltas[handles[1]], None), expected, atol=1e-4)
    with pytest.raises(tm.Error, match="no `score` head"):
        llm.classify("Hi")


def test_mistakes_are_named(tmp_path):
    llm = engine(embedder())
    for call, named in (
        (lambda: llm.generate("Hi"), "cannot generate. Use `embed`"),
        (lambda: llm.embed(["Hi", "x" * 64]), "Prompt 2 of 2: The prompt is too long"),
        (lambda: llm.embed("Hi", dimensions=65), "vectors have 64"),
        (lambda: llm.embed("Hi", prompt_name="passage"), "no prompt named 'passage'"),
        (lambda: tm.LLM(embedder(), pooler_config={"pooling_type": "ALL"}), "'ALL' is not supported"),
        (lambda: tm.LLM(embedder(), pooler_config={"type": "MEAN"}), "pooling_type and normalize"),
        (lambda: engine(embedder("max_tokens")).embed("Hi"), "'max_tokens' is not supported"),
        (lambda: tm.load(embedder())([[1, 2]]), 'readout="hidden"'),
    ):
        with pytest.raises(tm.Error, match=named):
            call()
    folder = shutil.copytree(embedder(), tmp_path / "dense")
    modules = json.loads((folder / "modules.json").read_text())
    (folder / "modules.json").write_text(
        json.dumps([*modules, {"type": "sentence_transformers.models.Dense"}])
    )
    with pytest.raises(tm.Error, match="Dense"):
        engine(folder).embed("Hi")
    edit(folder / "config.json", is_causal=False)
    with pytest.raises(tm.Error, match="is_causal"):
        tm.load(folder)


@functools.cache
def classifier(family, labels, pad):
    settings = {"vocab_size": 258, "num_labels": labels, "pad_token_id": pad, "head_dim": 16}
    language_model = make_reference(family, settings | {"tie_word_embeddings": labels == 1})
    model = transformers.AutoModelForSequenceClassification.from_config(language_model.config).float().eval()
    model.base_model.load_state_dict(language_model.base_model.state_dict())
    model.score.weight.data.normal_(std=0.2)
    model.save_pretrained(folder := scratch_folder("classifier"))
    save_tokenizer(folder)
    return folder, model.requires_grad_(False)


@pytest.mark.parametrize("case", [("llama", 1, EOS), ("qwen3", 3, None)], ids=str)
def test_scores_equal_transformers(case, tmp_path):
    folder, reference = classifier(*case)
    tokenizer, llm = transformers.AutoTokenizer.from_pretrained(folder), engine(folder)
    chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Go away."}]
    rows = [*tokenizer(TEXTS)["input_ids"], tokenizer.apply_chat_template(chat)["input_ids"]]
    expected = torch.cat([reference(torch.tensor([row])).logits for row in rows])
    for _ in range(2):
        found = [result.outputs for result in llm.classify([*TEXTS, chat])]
        np.testing.assert_allclose([each.logits for each in found], expected, atol=1e-4)
    probs = expected.sigmoid() if case[1] == 1 else expected.softmax(-1)
    np.testing.assert_allclose([each.probs for each in found], probs, atol=1e-4)
    assert [each.label for each in found] == [f"LABEL_{best}" for best in expected.argmax(-1)]

    model = tm.load(folder)
    assert tm.count_parameters(model) == reference.num_parameters()
    for side in ("left", "right"):
        batch = tokenizer(TEXTS, padding=True, padding_side=side, return_tensors="np")
        scores = jax.jit(lambda model, batch: model(**batch))(model, dict(batch))
        np.testing.assert_allclose(scores, expected[:4], atol=1e-4)
    tm.save(model, tmp_path / "orbax")
    convert(tmp_path / "orbax", tmp_path / "back", format="safetensors")
    assert not differences(bits_of(tmp_path / "back"), bits_of(folder))


def test_the_routes_give_the_same():
    expected = sentence_model(embedder()).encode(TEXTS, truncate_dim=8, normalize_embeddings=True)
    engine(embedder()).warmup()
    with serving(engine(embedder())) as server:
        for options in ({}, {"encoding_format": "float"}):
            reply = server.client.embeddings.create(model="tiny", input=TEXTS, dimensions=8, **options)
            np.testing.assert_allclose([each.embedding for each in reply.data], expected, atol=1e-4)
        assert reply.usage.prompt_tokens == sum(len(text) + 1 for text in TEXTS)
        reply = server.client.embeddings.create(model="tiny", input=[*b"Tide", EOS], dimensions=8)
        np.testing.assert_allclose(reply.data[0].embedding, expected[2], atol=1e-4)
        for path, body, named in (
            ("/v1/embeddings", {"input": ""}, "empty"),
            ("/v1/embeddings", {"input": ["a"] * 2049}, "2,048"),
            ("/v1/embeddings", {"input": "a", "dimensions": 99}, "have 64"),
            ("/v1/embeddings", {}, "either"),
            ("/v1/completions", {"prompt": "a"}, "cannot generate"),
            ("/classify", {"input": "a"}, "no `score` head"),
        ):
            assert named in refusal(server.http.post(path, json=body))
    folder, reference = classifier("llama", 1, EOS)
    with serving(engine(folder)) as server:
        (found,) = server.http.post("/classify", json={"input": "Tide"}).json()["data"]
    np.testing.assert_allclose(found["logits"], reference(torch.tensor([[*b"Tide"]])).logits[0], atol=1e-4)
