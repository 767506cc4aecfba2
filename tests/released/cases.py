"""The commands behind what version 0.1.0 stored, and behind its golden losses.

`record.py` runs them with that version, and the tests repeat them with today's. All paths are relative to the
unpacked archive, and only the public interface is used.
"""

import json
from pathlib import Path

import stoker

HERE = Path(__file__).parent
ARCHIVE = HERE / "stored.tar.xz"
GOLDEN = HERE / "golden_losses.json"

PROMPT = "Old Zoë feeds the café lamp."
CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Who feeds the boiler?"}]

ON_CPU = {"train.device": "cpu", "train.precision": "fp32"}
QUIET = ON_CPU | {"eval.samples": 0, "eval.every_steps": 1000, "report.tensorboard": False}
SHAPE = {"model.width": 16, "model.heads": 2, "model.kv_heads": 1, "model.hidden": 32, "model.tied_head": True}
NEW = QUIET | SHAPE | {"model.context": 96, "train.batch_size": 4}
TUNED = QUIET | {"train.batch_size": 4, "optimizer.lr": 0.01}
LORA = {"adapter.kind": "lora", "adapter.rank": 2}

MARKERS = ["<|im_start|>", "<|im_end|>"]
TEMPLATE = (
    "{% for turn in messages %}<|im_start|>{{ turn.role }} {{ turn.content }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant {% endif %}"
)

# The arguments of `stoker.prepare`, by its folder.
DATA = {
    "text": {"sources": "sources/notes", "vocab_size": 288},
    "chats": {"sources": "sources/chats.jsonl", "tokenizer": "finished"},
    "pairs": {"sources": "sources/pairs.jsonl", "tokenizer": "finished"},
    "general": {"sources": "sources/general.txt", "tokenizer": "finished"},
}

# The arguments of `stoker.train`, by the run's folder.
RUNS = {
    "finished": {
        "sources": "text",
        "preset": "tiny",
        "steps": 80,
        "settings": NEW | {"schedule.cooldown": 0.05, "eval.samples": 1, "report.tensorboard": True},
    },
    "chat-model": {"sources": "chats", "base": "finished", "steps": 40, "settings": TUNED},
    "adapter": {"sources": "sources/pairs.jsonl", "base": "finished", "steps": 6, "settings": TUNED | LORA},
    # Its tokenizer has the markers of TEMPLATE, which its text never uses.
    "unused-markers": {
        "sources": "sources/notes",
        "preset": "tiny",
        "tokenizer": "sources/markers",
        "steps": 10,
        "settings": NEW | {"model.layers": 1},
    },
    # No preset: the recipe chose the other settings, and a later recipe must not choose again.
    "interrupted": {
        "sources": "sources/notes",
        "vocab_size": 288,
        "steps": 10,
        "settings": NEW | {"model.layers": 1, "model.head_size": 8, "model.dropout": 0.1},
    },
    "interrupted-chats": {"sources": "sources/chats.jsonl", "base": "finished", "steps": 12, "settings": TUNED},
    "interrupted-lora": {
        "sources": "sources/chats.jsonl",
        "base": "unused-markers",
        "chat_template": TEMPLATE,
        "steps": 12,
        "settings": TUNED | LORA,
    },
    "interrupted-replay": {
        "sources": "sources/general.txt",
        "base": "finished",
        "replay": "sources/notes",
        "steps": 10,
        "settings": TUNED | LORA,
    },
    "sharded": {"sources": "text", "preset": "tiny", "steps": 10, "devices": 2, "settings": NEW | {"parallel.zero": 3}},
}
INTERRUPTED = ["interrupted", "interrupted-chats", "interrupted-lora", "interrupted-replay", "sharded"]
INTERRUPTED_AT = 4
EXTENDED_STEPS = {"adapter": 9, "finished": 86}  # in this order, since extending the base changes it

# The arguments of `stoker.quantize`, by its folder.
QUANTIZED = {"4-bit": {"method": "rtn", "bits": 4, "group": 32}, "nf4": {"method": "nf4"}}

MODELS = [
    "finished",
    "finished/latest",
    "chat-model",
    "adapter",
    "adapter/best",
    "sharded/latest",
    *(f"{name}/latest" for name in INTERRUPTED if name != "sharded"),
    *QUANTIZED,
]

SWEEP = ["sweep", "sources/general.txt", "--out", "sweep", "--flops", "4e9", "--tokenizer", "char", "--device", "cpu"]
SWEEP += ["--set", "model.context=16", "--set", "train.batch_size=2", "--json"]
SWEEP_RUNS_LEFT = 1


def _pretraining(settings, **options):
    return {"sources": "text", "preset": "tiny", "settings": NEW | settings, **options}


def _tuning(source, settings, base="finished", **options):
    return {"sources": source, "base": base, "settings": TUNED | {"base.compare": False} | settings, **options}


_GPT2 = {"norm": "layernorm", "positions": "learned", "activation": "gelu", "bias": True, "init": "gpt2"}
_MAMBA = {"feed_forwards": "none", "positions": "none", "ssm.modes": 4}
_ARCHITECTURES = {
    "gpt2-with-dropout": _GPT2 | {"dropout": 0.1},
    "window": {"window": 5, "qk_norm": True, "activation": "relu2", "logit_cap": 10, "tied_head": False},
    "latent": {"mixers": "latent", "kv_heads": 2, "latent.kv_rank": 8, "latent.q_rank": 8, "latent.rope_size": 4},
    "linear": {"mixers": "linear", "kv_heads": 2},
    "s4": {"mixers": "s4", "ssm.modes": 4},
    "mamba": _MAMBA | {"mixers": "mamba"},
    "mamba2": _MAMBA | {"mixers": "mamba2"},
    "rwkv": {"mixers": "rwkv", "feed_forwards": "rwkv", "positions": "none", "embedding_norm": True, "kv_heads": 2},
    "hybrid": {"mixers": "mamba2,attention", "ssm.modes": 4},
    "experts": {"experts.count": 4, "experts.hidden": 16},
    "experts-with-capacity": {"experts.count": 4, "experts.active": 1, "experts.capacity": 1.0},
    "shared-experts": {"experts.count": 4, "experts.shared": 1, "experts.scores": "sigmoid", "experts.bias_step": 0.01},
}
_MUON_VARIANT = {f"optimizer.{key}": True for key in ("polar_express", "split_heads", "even_neurons")}
_ANSWERS = {"distill.answers": 1, "distill.answer_tokens": 24, "distill.answer_stop": "."}
_GRPO = {"train.batch_size": 8, "reinforce.group": 4, "reinforce.max_tokens": 4}

# The arguments of `stoker.train` for each way of training.
WAYS = {
    **{kind: _pretraining({"optimizer.kind": kind}) for kind in ("muon", "adamw", "lamb", "shampoo")},
    "normuon": _pretraining(_MUON_VARIANT),
    "masked-documents": _pretraining({"train.mask_documents": True, "train.begin_sequences": True}),
    "accumulation": _pretraining({"train.micro_batch_size": 2, "train.recompute": "full", "train.z_loss": 0.001}),
    **{
        name: _pretraining({f"model.{key}": value for key, value in model.items()})
        for name, model in _ARCHITECTURES.items()
    },
    "continued": _tuning("general", {}),
    "replay": _tuning("general", {}, replay="text", replay_share=0.5),
    "chats": _tuning("chats", {}),
    "completions": _tuning("pairs", {}),
    "lora": _tuning("general", LORA),
    "lora-on-chats": _tuning("chats", LORA, base="chat-model"),
    "qlora": _tuning("general", LORA | {"adapter.kind": "qlora"}),
    "bottleneck": _tuning("general", {"adapter.kind": "bottleneck", "adapter.rank": 4}),
    "prefix": _tuning("general", {"adapter.kind": "prefix", "adapter.length": 4}),
    "soft-targets": _pretraining({"distill.temperature": 2}, teacher="finished"),
    "teachers-layers": {"sources": "text", "teacher": "finished", "settings": TUNED | {"distill.layers": 1}},
    "teachers-answers": _tuning("sources/prompts.txt", _ANSWERS, teacher="finished", val="sources/val-prompts.txt"),
    "grpo": _tuning("sources/prompts.txt", _GRPO, reward="sources/reward.py:vowels", val="sources/val-prompts.txt"),
    "two-ranks": _pretraining({}, devices=2),
    "tensor-parallel": _pretraining({"parallel.tensor": 2, "model.kv_heads": 2}, devices=2),
    "pipeline": _pretraining({"parallel.pipeline": 2}, devices=2),
}
GOLDEN_STEPS = 5


def curves(run):
    """Each of these measures that the run logged, by step."""
    lines = [json.loads(line) for line in Path(run, "metrics.jsonl").read_text().splitlines()]
    return {key: [line[key] for line in lines] for key in ("loss", "grad_norm", "lr", "reward") if key in lines[0]}


def train(out, arguments, **changes):
    result = stoker.train(out=out, **(arguments | changes))
    return curves(out) | {"val_loss": result.val_loss}


def train_briefly(way, out):
    return train(out, WAYS[way], steps=GOLDEN_STEPS)


def behaviour(path):
    """How a stored model reads a text and a chat, and its logits after the text."""
    model = stoker.load(path, device="cpu", precision="fp32")
    ids = model.tokenizer.encode(PROMPT)
    return {"ids": ids, "chat_ids": model.tokenizer.encode_chat(CHAT), "logits": model.logits(ids)[-2:].tolist()}
