"""Tiny random Eagle3 drafts in each published dialect, and a plain PyTorch version of what they compute."""

# ruff: noqa: E501

import functools
import json
from dataclasses import dataclass, field

import torch
from safetensors.torch import save_file

from tests.families import VOCAB, scratch_folder

TAPS = "eagle_aux_hidden_state_layer_ids"


@dataclass(frozen=True)
class Draft:
    """What a draft means. `write_draft` spells it in a dialect, and `Reference` computes it."""

    dialect: str
    taps: tuple | None = None
    """The layers whose inputs it reads. None leaves them to the default."""
    vocab: int = VOCAB
    draft_vocab: int | None = 40
    """None for the whole vocabulary."""
    width: int = 64
    target_width: int = 64
    head_dim: int = 16
    theta: float | None = None
    layers: int = 1
    window: int | None = None
    embedding: bool = False
    head: bool = True
    qk_norm: bool = False
    norm_before_residual: bool = False
    flags: dict = field(default_factory=dict, hash=False)


# fmt: off
DRAFTS = {
    "original": Draft("original"),
    "specforge": Draft("specforge", taps=(0, 1, 2), head_dim=24, theta=500.0, flags={"fc_norm": True}),
    "angelslim": Draft("angelslim", theta=1e6, embedding=True, width=32, head_dim=8),
    "speculators": Draft("speculators", theta=5e5, norm_before_residual=True, embedding=True),
    "speculators-qwen3": Draft("speculators", taps=(0, 1), layers=2, qk_norm=True, window=5, flags={"norm_before_fc": True, "norm_output": True}),
    "speculators-headless": Draft("speculators", draft_vocab=None, head=False),
}
# fmt: on
HEADS, KV_HEADS, MLP, EPS = 4, 2, 96, 1e-5


def draft_tensors(draft, seed=0):
    """Under the names of speculators. Every value is exact in float16 and in bfloat16."""
    generator = torch.Generator().manual_seed(seed)
    width, count, size = draft.width, len(draft.taps or "123"), draft.head_dim
    rows = draft.draft_vocab or draft.vocab
    shapes = {"fc": (width, count * draft.target_width), "norm": (width,), "layers.0.hidden_norm": (width,)}
    for n in range(draft.layers):
        inputs = width if n else 2 * width
        layer = {"input_layernorm": (width,), "post_attention_layernorm": (width,)}
        layer |= {"self_attn.q_proj": (HEADS * size, inputs), "self_attn.o_proj": (width, HEADS * size)}
        layer |= {f"self_attn.{p}_proj": (KV_HEADS * size, inputs) for p in "kv"}
        layer |= {f"self_attn.{p}_norm": (size,) for p in "qk" if draft.qk_norm}
        layer |= {"mlp.gate_proj": (MLP, width), "mlp.up_proj": (MLP, width), "mlp.down_proj": (width, MLP)}
        shapes |= {f"layers.{n}.{name}": shape for name, shape in layer.items()}
    shapes |= {"embed_tokens": (draft.vocab, width)} if draft.embedding else {}
    shapes |= {"lm_head": (rows, width)} if draft.head else {}
    shapes |= {"input_norm": (count * draft.target_width,)} if draft.flags.get("norm_before_fc") else {}
    shapes |= {f"fc_norm.{n}": (draft.target_width,) for n in range(count) if draft.flags.get("fc_norm")}
    tensors = {
        f"{name}.weight": torch.randint(-50, 51, shape, generator=generator) / 256
        if shape[1:]
        else torch.randint(32, 96, shape, generator=generator) / 64
        for name, shape in shapes.items()
    }
    if draft.draft_vocab or draft.dialect != "speculators":
        ids = torch.randperm(draft.vocab, generator=generator)[:rows].sort().values
        tensors |= {"d2t": ids - torch.arange(rows), "t2d": torch.isin(torch.arange(draft.vocab), ids)}
    return tensors


def draft_config(draft):
    layer = {"model_type": "qwen3" if draft.qk_norm else "llama", "hidden_act": "silu", "rms_norm_eps": EPS}
    layer |= {"vocab_size": draft.vocab, "hidden_size": draft.width, "intermediate_size": MLP}
    layer |= {
        "num_attention_heads": HEADS,
        "num_key_value_heads": KV_HEADS,
        "num_hidden_layers": draft.layers,
    }
    layer |= {"max_position_embeddings": 2048} | ({"rope_theta": draft.theta} if draft.theta else {})
    if draft.window:
        layer |= {"sliding_window": draft.window, "layer_types": ["sliding_attention"] * draft.layers}
    top = {"draft_vocab_size": draft.draft_vocab or draft.vocab} | draft.flags
    if draft.dialect == "original":
        return layer | top | {"architectures": ["LlamaForCausalLM"], "torch_dtype": "float16"}
    layer["head_dim"] = draft.head_dim
    top["target_hidden_size"] = None if draft.width == draft.target_width else draft.target_width
    if draft.dialect == "speculators":
        top |= {"architectures": ["Eagle3Speculator"], "speculators_model_type": "eagle3", TAPS: draft.taps}
        top |= {} if draft.norm_before_residual else {"norm_before_residual": False}
        return top | {"transformer_layer_config": layer}
    name = {"specforge": "LlamaForCausalLMEagle3", "angelslim": "Eagle3LlamaForCausalLM"}[draft.dialect]
    outputs = {"eagle_config": {TAPS: [tap - 1 for tap in draft.taps]}} if draft.taps else {}
    return layer | top | outputs | {"architectures": [name]}


def write_draft(folder, draft, tensors=None):
    dtype = torch.float16 if draft.dialect == "original" else torch.bfloat16
    prefix = "layers.0." if draft.dialect == "speculators" else "midlayer."
    stored = {
        name.replace("layers.0.", prefix): tensor.to(dtype) if tensor.is_floating_point() else tensor
        for name, tensor in (tensors or draft_tensors(draft)).items()
    }
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(draft_config(draft)))
    if draft.dialect == "original":
        torch.save(stored, folder / "pytorch_model.bin")
    else:
        save_file(stored, folder / "model.safetensors")
    return folder


@functools.cache
def draft_checkpoint(name):
    """Fits every model of `tests.families`. Shared between tests: copy it before changing it."""
    return write_draft(scratch_folder(f"draft-{name}"), DRAFTS[name])


class Reference:
    """A draft beside a transformers target, one token at a time, with a list for its cache."""

    def __init__(self, draft, target, tensors=None):
        self.draft, self.target = draft, target
        self.tensors = tensors or draft_tensors(draft)
        last = target.config.num_hidden_layers
        # A target of under four layers lacks some of the usual three, and gives its nearest.
        self.taps = draft.taps or sorted(min(max(n, 0), last - 1) for n in (2, last // 2, last - 3))

    @torch.no_grad()
    def propose(self, tokens, steps, forced=None):
        """The logits and the target ids of `steps` greedy drafts after `tokens`, or of the `forced` ones."""
        seen, model = [], self.target.model
        hooks = [
            module.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0][0]))
            for module in (*model.layers, model.norm)
        ]
        self.target(torch.tensor([list(tokens[:-1])]), use_cache=False)
        for hook in hooks:
            hook.remove()
        cache = [[] for _ in range(self.draft.layers)]
        for position, token in enumerate(tokens[1:]):
            logits, hidden = self._step(token, self._fuse([seen[n][position] for n in self.taps]), cache)
        all_logits, ids = [], []
        for n in range(steps):
            best = int(logits.argmax())
            all_logits.append(logits)
            ids.append(best + int(self.tensors["d2t"][best]) if "d2t" in self.tensors else best)
            logits, hidden = self._step(ids[-1] if forced is None else forced[n], hidden, cache)
        return torch.stack(all_logits).numpy(), ids

    def _weight(self, name):
        return self.tensors[f"{name}.weight"].float()

    def _norm(self, name, x):
        return torch.nn.functional.rms_norm(x, x.shape[-1:], self._weight(name), EPS)

    def _fuse(self, taps):
        if self.draft.flags.get("fc_norm"):
            taps = [self._norm(f"fc_norm.{n}", tap) for n, tap in enumerate(taps)]
        x = torch.cat(taps)
        return self._weight("fc") @ (
            self._norm("input_norm", x) if self.draft.flags.get("norm_before_fc") else x
        )

    def _step(self, token, x, cache):
        draft = self.draft
        table = self._weight("embed_tokens") if draft.embedding else self.target.get_input_embeddings().weight
        for n in range(draft.layers):
            at = f"layers.{n}."
            inputs = self._norm(at + "input_layernorm", x if n else table[int(token)])
            if n == 0:
                normed = self._norm(at + "hidden_norm", x)
                inputs, x = torch.cat([inputs, normed]), normed if draft.norm_before_residual else x
            x = x + self._attend(at + "self_attn.", inputs, cache[n])
            y = self._norm(at + "post_attention_layernorm", x)
            gate, up = (self._weight(f"{at}mlp.{p}_proj") @ y for p in ("gate", "up"))
            x = x + self._weight(at + "mlp.down_proj") @ (gate * gate.sigmoid() * up)
        normed = self._norm("norm", x)
        logits = self._weight("lm_head") @ normed if draft.head else self.target.lm_head(normed)
        return logits, normed if draft.flags.get("norm_output") else x

    def _attend(self, at, x, cache):
        size = self.draft.head_dim
        q, k, v = ((self._weight(f"{at}{p}_proj") @ x).view(-1, size) for p in "qkv")
        if self.draft.qk_norm:
            q, k = self._norm(at + "q_norm", q), self._norm(at + "k_norm", k)
        turn = torch.exp(
            1j * len(cache) / (self.draft.theta or 10_000.0) ** (torch.arange(0, size, 2) / size)
        )
        q, k = (torch.complex(*y.chunk(2, -1)) * turn for y in (q, k))
        cache.append((k, v))
        visible = cache[-(self.draft.window or len(cache)) :]
        keys, values = (
            torch.stack(each).repeat_interleave(len(q) // len(k), dim=1)
            for each in zip(*visible, strict=True)
        )
        weights = ((q * keys.conj()).real.sum(-1) / size**0.5).softmax(0)
        return self._weight(at + "o_proj") @ (weights[..., None] * values).sum(0).flatten()


def load_draft(source, target):
    """Our draft with its weights, as they are in the file."""
    from tpu_models.checkpoints.formats.eagle3 import open_draft
    from tpu_models.checkpoints.to_device import fill, to_device

    return fill(
        open_draft(source, target), lambda _, variable, weight: to_device(weight, variable.spec, None)
    )
