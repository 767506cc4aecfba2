"""Moved."""

# ruff: noqa
from stoker.training.pretrained import Base, requested_base, saved_tokenizer, starting_weights
from stoker.training.methods.distill.layers import thinned


def open_start(settings):
    name = settings.base.model
    return None if name is None else thinned(Base(name, settings.adapter).bundle, settings.distill.layers)
