"""Small models for the engine's tests, and what they write without it."""

import torch

from stoker import Engine, LanguageModel
from stoker.model import build
from stoker.tokenizer import train_char
from support import DEVICE, random_weights, small_spec

ALPHABET = "".join(map(chr, range(40, 100)))  # 60 of the models' 67 ids


def small_model(name="llama", ends=False, noise=0.0, kernels="auto", **changes):
    """With `noise`, it agrees with the model without only most of the time, as a draft does."""
    spec = small_spec(name, **{"context": 48} | changes)
    weights, others = random_weights(spec), random_weights(spec, seed=1)
    weights = {key: (weight + noise * others[key]).to(DEVICE) for key, weight in weights.items()}
    return LanguageModel(build(spec, weights).eval(), train_char([ALPHABET], ends), kernels)


def engine_of(model, draft=None, **settings):
    settings = {"max_sequences": 8, "block_size": 4} | settings
    return Engine(model, draft=draft, settings={f"engine.{key}": value for key, value in settings.items()})


def logprobs_of(model, ids):
    return model.logits(ids)[:, : model.tokenizer.vocab_size].double().log_softmax(1).cpu()


def greedy(model, ids, tokens, shape=lambda ids, logits: logits):
    ids = list(ids)
    for _ in range(tokens):
        logits = model.logits(ids)[-1:, : model.tokenizer.vocab_size].cpu()
        ids.append(int(shape(torch.tensor([ids]), logits).argmax()))
    return ids[-tokens:]
