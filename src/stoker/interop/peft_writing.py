"""Moved."""

# ruff: noqa
from stoker.interop import peft
from stoker.interop.families import choose_family


def target_modules(spec):
    return peft.target_modules(choose_family(spec), spec)
