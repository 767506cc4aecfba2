"""Adapters: LoRA, bottlenecks and prefixes, with their settings, their first weights and merging."""
