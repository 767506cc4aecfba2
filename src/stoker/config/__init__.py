"""Load, override and validate settings. Each section's class lives beside the code that uses it."""

from stoker.config.layers import Table, flatten, merge, nest, parse_assignment, preset, presets, read_toml
from stoker.config.section import NO_OPTIONS, Options, Section
from stoker.config.units import Count, Seconds, Size

__all__ = [
    "NO_OPTIONS",
    "Count",
    "Options",
    "Seconds",
    "Section",
    "Size",
    "Table",
    "flatten",
    "merge",
    "nest",
    "parse_assignment",
    "preset",
    "presets",
    "read_toml",
]
