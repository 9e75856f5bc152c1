"""End tokens, stop strings and token texts, with tokenizers of both common kinds."""

import copy
import json

import pytest
import transformers

import tpu_models as tm
from tests.families import make_reference
from tests.texts import BOS, EOS, byte_tokenizer, copy_of, text_checkpoint
from tpu_models.engine.frontend.tokenizer import Tokenizer

SIZES = {"max_num_seqs": 4, "max_num_batched_tokens": 16, "block_size": 4, "max_model_len": 96}
HI = [{"role": "user", "content": "Hi"}]


def saying(token, **others):
    return tm.SamplingParams(logit_bias={token: 100}, temperature=0, max_tokens=3, **others)


def test_the_tokenizers_and_the_templates_end_tokens_count_beside_the_configs(tmp_path):
    folder = copy_of(text_checkpoint(), tmp_path)
    for path in (folder / "config.json", folder / "generation_config.json"):
        path.write_text(json.dumps(json.loads(path.read_text()) | {"eos_token_id": 0}))
    llm = tm.LLM(folder, **SIZES)
    for token in (0, EOS):
        assert llm.chat(HI, saying(token))[0].outputs[0].token_ids == [token]
    template = "{% for m in messages %}{{ m.content }}<s>\n{% endfor %}"
    assert llm.chat(HI, saying(BOS), chat_template=template)[0].outputs[0].token_ids == [BOS]
    assert llm.chat(HI, saying(BOS))[0].outputs[0].token_ids == [BOS] * 3
    (stopped,) = llm.generate("Hi", saying(BOS, stop="<s><s>"))[0].outputs
    assert (stopped.token_ids, stopped.text, stopped.stop_reason) == ([BOS] * 2, "", "<s><s>")


@pytest.fixture(scope="module")
def sentencepiece(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sentencepiece")
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", *"soa", "▁a"]
    vocabulary = {piece: token for token, piece in enumerate(pieces)}
    transformers.LlamaTokenizer(vocab=vocabulary, merges=[("▁", "a")]).save_pretrained(folder)
    make_reference("llama", {"vocab_size": len(pieces)}).save_pretrained(folder)
    return tm.LLM(folder, **SIZES)


@pytest.mark.parametrize(
    "prompt", ["so", "so é", "é", "中文", "so\n", "so</s>", "\N{REPLACEMENT CHARACTER}", [1]]
)
def test_a_completion_continues_the_text_of_its_prompt(sentencepiece, prompt):
    tokenizer = sentencepiece.get_tokenizer()
    params = saying(tokenizer.convert_tokens_to_ids("▁a"), logprobs=0)
    (result,) = sentencepiece.generate([prompt], params)
    (output,) = result.outputs
    before, after = (
        tokenizer.decode(tokens, skip_special_tokens=True)
        for tokens in (result.prompt_token_ids, result.prompt_token_ids + output.token_ids)
    )
    assert before + output.text == after
    assert "".join(delta.text for delta in sentencepiece.stream(prompt, params)) == output.text
    assert [each.decoded_token for found in output.logprobs for each in found.values()] == [" a"] * 3


def test_a_prompt_that_ends_inside_a_character_stays_out_of_the_output(sentencepiece):
    word, first, second = 263, 3 + 0xC3, 3 + 0xA9
    assert sentencepiece.generate([word, first], saying(word))[0].outputs[0].text == " a a a"
    (output,) = sentencepiece.generate([word, first], saying(second, logprobs=0))[0].outputs
    assert output.text == "\N{REPLACEMENT CHARACTER}" * 3
    assert output.logprobs[0][second].decoded_token == r"bytes:\xa9"


def test_a_text_that_is_far_too_long_is_refused_after_little_tokenizing(monkeypatch):
    tokenizer, read = Tokenizer(text_checkpoint()), []
    counted = tokenizer.loaded = copy.copy(byte_tokenizer())
    monkeypatch.setattr(
        counted, "encode", lambda text, **how: read.append(len(text)) or byte_tokenizer().encode(text, **how)
    )
    for size in (2_000_000, 16_000_000):
        with pytest.raises(tm.Error, match="too long"):
            tokenizer.encode("a" * size, 131072)
    assert sum(read) < 2 * 131072
    assert tokenizer.encode("é" * 65535, 131072) == [BOS, *("é" * 65535).encode()]
