"""A tiny checkpoint that takes text: one token per byte, and a chat template that writes BOS itself."""

import functools
import shutil

from tests.families import make_reference, scratch_folder

BOS, EOS = 256, 257
TEMPLATE = (
    "{{ bos_token }}{% if tools %}{{ tools | length }} tools {% endif %}"
    "{% for m in messages %}{% if m.role == 'robot' %}{{ raise_exception('no robots') }}{% endif %}"
    "{{ m.role + ':' + m.content }};{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)


@functools.cache
def byte_tokenizer():
    import tokenizers
    from transformers import PreTrainedTokenizerFast
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    core = tokenizers.Tokenizer(
        tokenizers.models.BPE({char: byte for byte, char in bytes_to_unicode().items()}, [])
    )
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    core.add_special_tokens(["<s>", "</s>"])
    core.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", BOS)])
    return PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE
    )


@functools.cache
def text_reference():
    return make_reference("llama", {"vocab_size": 258, "bos_token_id": BOS, "eos_token_id": EOS})


@functools.cache
def text_checkpoint():
    """Shared between tests: copy it before changing it."""
    folder = scratch_folder("text")
    text_reference().save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return folder


def copy_of(folder, destination):
    return shutil.copytree(folder, destination / "model")
