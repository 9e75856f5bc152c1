"""A Hugging Face folder: which of its files matter, and the tensors in them."""

import tempfile
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from fnmatch import fnmatchcase
from pathlib import Path

from weight_mapping import arrays, parallel, pickled, safetensors
from weight_mapping.errors import CheckpointError
from weight_mapping.files import decode_text, is_local, read_json
from weight_mapping.tensor import Tensor

CONFIG = "config.json"
SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"
UNFINISHED = ".unfinished"
"""The subfolder in which a checkpoint is written until it is whole."""

PICKLED = ("pytorch_model.bin", "pytorch_model.bin.index.json")
INDEXES = (INDEX, PICKLED[1])
TEMPLATES = "additional_chat_templates"
"""The subfolder of a tokenizer's named chat templates."""
MODULES = "modules.json"
POOLING = "1_Pooling"
SENTENCES = ("config_sentence_transformers.json", "sentence_bert_config.json")
"""These three are what sentence-transformers adds to an embedding model."""
SUBFOLDERS = {TEMPLATES: ("*.jinja",), POOLING: (CONFIG,)}

TOKENIZERS = (
    *("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", "tekken.json"),
    *("spiece.model", "sentencepiece.model", "sentencepiece.bpe.model", "tiktoken.model"),
)
"""A folder with a tokenizer has one of these."""
_MODELOPT = "hf_quant_config.json"
QUANTIZERS = ("quantize_config.json", _MODELOPT)
"""Settings that quantizers leave beside the config."""
_READ_BY_LOADERS = (
    *(CONFIG, "generation_config.json", *QUANTIZERS, "chat_template.jinja", "chat_template.json"),
    *(*TOKENIZERS, "tokenizer_config.json", "merges.txt", "special_tokens_map.json", "added_tokens.json"),
    *("tokenizer.*.json", "tokenizer.model.v*", "*.tiktoken", "*.spm", "bpe.codes"),
    *("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json"),
    *(MODULES, *SENTENCES),
)
_TERMS = ("LICENSE*", "NOTICE*", "USE_POLICY*")
_TEXT = (".json", ".jinja", ".txt")


def is_read_by_loaders(name: str) -> bool:
    """Whether this path within a folder is a config, or a file of the tokenizer or of a processor."""
    parent, _, file = name.rpartition("/")
    patterns = {"": _READ_BY_LOADERS, **SUBFOLDERS}.get(parent, ())
    return not file.startswith(".") and any(fnmatchcase(file, pattern) for pattern in patterns)


def is_companion(name: str) -> bool:
    """Whether this is one of the small files that go with the weights: configs, tokenizer, licence."""
    return is_read_by_loaders(name) or ("/" not in name and any(fnmatchcase(name, p) for p in _TERMS))


def companion_names(folder: Path) -> list[str]:
    parents = [parent for parent in SUBFOLDERS if (folder / parent).is_dir()]
    nested = [f"{parent}/{name}" for parent in parents for name in file_names(folder / parent)]
    return list(filter(is_companion, [*file_names(folder), *nested]))


def companions(folder: Path) -> dict[str, bytes]:
    """Their contents. The text that loaders read becomes plain UTF-8, as transformers needs it."""
    return _as_utf8(_stored_companions(folder), folder)


@contextmanager
def for_transformers(folder: Path) -> Iterator[Path]:
    """The folder, or a copy of its companions if transformers would not read them: it knows no buckets."""
    stored = _stored_companions(folder)
    files = _as_utf8(stored, folder)
    if is_local(folder) and files == stored:
        yield folder
        return
    with tempfile.TemporaryDirectory() as copy:
        for name, data in files.items():
            Path(copy, name).parent.mkdir(exist_ok=True)
            Path(copy, name).write_bytes(data)
        yield Path(copy)


def _stored_companions(folder: Path) -> dict[str, bytes]:
    try:
        return {name: (folder / name).read_bytes() for name in companion_names(folder)}
    except OSError as error:
        raise CheckpointError(f"Cannot read {error.filename or folder}: {error.strerror or error}.") from None


def _as_utf8(files: Mapping[str, bytes], folder: Path) -> dict[str, bytes]:
    texts = [name for name in files if is_read_by_loaders(name) and name.endswith(_TEXT)]
    return {**files, **{name: decode_text(files[name], folder / name).encode() for name in texts}}


def file_names(folder: Path) -> list[str]:
    try:
        return sorted(path.name for path in folder.iterdir() if not path.is_dir())
    except OSError as error:
        raise CheckpointError(f"Cannot read {folder}: {error.strerror or error}.") from None


def read_config(folder: Path) -> dict:
    if CONFIG not in (names := file_names(folder)):
        if (folder / UNFINISHED).exists():
            raise CheckpointError(
                f"{folder} is an unfinished checkpoint. Run the command that wrote it again."
            )
        raise no_config(names, folder)
    config = read_json(folder / CONFIG)
    if _MODELOPT in names and not config.get("quantization_config"):  # Early releases declare it only there.
        config["quantization_config"] = {"quant_method": "modelopt", **read_json(folder / _MODELOPT)}
    return config


def no_config(names: Collection[str], where: object) -> CheckpointError:
    if "adapter_config.json" in names:
        return CheckpointError(
            f"{where} holds an adapter, not a model. Load its base model, then the adapter."
        )
    if "_CHECKPOINT_METADATA" in names:
        return CheckpointError(
            f"{where} is an Orbax checkpoint with no {CONFIG}. If plain Orbax saved it, copy {CONFIG}, "
            "tpu_models.json and the tokenizer's files into it from the folder that was restored."
        )
    gguf = " GGUF files are not supported." if any(name.endswith(".gguf") for name in names) else ""
    return CheckpointError(
        f"{where} has no {CONFIG}.{gguf} Give the folder or hub id of a Hugging Face model."
    )


def entry_file(names: Collection[str], where: object) -> str:
    """The index, or else the one file of weights, among the files at the top of a folder."""
    found = [name for name in names if name.endswith(".safetensors") and "/" not in name]
    for name in (SINGLE, INDEX):
        if name in names:
            return name
    if len(found) == 1 and "-of-" not in found[0] and not found[0].startswith("adapter_model"):
        return found[0]
    for name in PICKLED:
        if name in names:
            return name
    if found:
        raise CheckpointError(f"{where} has {found[0]} but no {INDEX} to list the shards. Download that too.")
    if any(name.endswith(".gguf") for name in names):
        raise CheckpointError(
            f"{where} has only GGUF weights, which are not supported. Use the original model."
        )
    if any(fnmatchcase(name, "pytorch_model-*-of-*.bin") for name in names):
        raise CheckpointError(f"{where} has no {PICKLED[1]} to list its shards. Download that too.")
    if others := [name for name in names if name.endswith((".pt", ".pth")) and "/" not in name]:
        raise CheckpointError(
            f"{where} has {others[0]}, but no weights under transformers' names, {SINGLE} or {PICKLED[0]}. "
            "Load it with transformers and call save_pretrained."
        )
    raise CheckpointError(
        f'{where} has no {SINGLE} or {INDEX}. Download the weights, or pass weights="random".'
    )


def read_index(path: Path) -> dict[str, str]:
    """The file of each tensor."""
    files = read_json(path).get("weight_map")
    if not isinstance(files, dict) or not all(isinstance(name, str) for name in files.values()):
        raise CheckpointError(
            f"{path} needs a weight_map from tensor names to file names. Download it again."
        )
    for name in set(files.values()):
        if name.startswith("/") or ".." in name.split("/") or "\\" in name or "\0" in name:
            raise CheckpointError(f"{path} names the file {name!r}, which is outside its folder.")
    return files


def weight_files(folder: Path) -> list[str]:
    """The names of the files that `read_tensors` needs."""
    entry = entry_file(file_names(folder), folder)
    return [entry, *sorted(set(read_index(folder / entry).values()))] if entry in INDEXES else [entry]


def read_tensors(folder: Path) -> dict[str, Tensor]:
    """Every tensor of a folder, lazily. Only headers are read."""
    entry = entry_file(file_names(folder), folder)
    read_file = pickled.read_file if entry in PICKLED else safetensors.read_file
    if entry not in INDEXES:
        return read_file(folder / entry)
    index = read_index(folder / entry)
    shards = sorted(set(index.values()))
    if absent := [name for name in shards if not (folder / name).exists()]:
        raise CheckpointError(
            f"{folder} lacks {len(absent)} of the {len(shards)} shards that its index lists: "
            f"{', '.join(absent[:3])}{' ...' if absent[3:] else ''}. Finish the download."
        )
    tensors: dict[str, Tensor] = {}
    headers = parallel.ahead(read_file, (folder / shard for shard in shards))
    for shard, found in zip(shards, headers, strict=True):
        tensors |= {name: tensor for name, tensor in found.items() if index.get(name, shard) == shard}
    for name, shard in index.items():
        if name not in tensors:
            raise CheckpointError(
                f"{folder / shard} lacks {name}, which the index lists. Download both again."
            )
    return tensors


def split_into_files(tensors: Mapping[str, Tensor], file_bytes: int) -> dict[str, dict[str, Tensor]]:
    """Share tensors out among files of about this size, named as transformers names them."""
    shards: list[dict[str, Tensor]] = [{}]
    size = 0
    for name, tensor in tensors.items():
        if shards[-1] and size + arrays.nbytes(tensor) > file_bytes:
            shards.append({})
            size = 0
        shards[-1][name] = tensor
        size += arrays.nbytes(tensor)
    if len(shards) == 1:
        return {SINGLE: shards[0]}
    return {f"model-{n:05}-of-{len(shards):05}.safetensors": shard for n, shard in enumerate(shards, 1)}


def index_of(files: Mapping[str, Mapping[str, Tensor]]) -> dict:
    """The contents of the index of these files."""
    total = sum(arrays.nbytes(tensor) for tensors in files.values() for tensor in tensors.values())
    weight_map = {name: file for file, tensors in files.items() for name in tensors}
    return {"metadata": {"total_size": total}, "weight_map": weight_map}
