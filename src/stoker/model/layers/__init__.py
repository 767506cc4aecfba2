"""The kinds of mixer and feed-forward, a file for each, and the norms and rotary positions that they share."""


def __getattr__(name: str) -> object:  # OLD
    from importlib import import_module

    homes = {"Add": "layers.norm", "Attention": "layers.attention", "FeedForward": "layers.dense", "Linear": "linear"}
    if name == "rotation_at":
        rope = import_module("stoker.model.layers.rope")
        return lambda at, spec: rope.rope_cos_sin(at, spec.head_size, spec.rope_base, spec.rope_scaling)
    if name not in homes:
        raise AttributeError(name)
    return getattr(import_module(f"stoker.model.{homes[name]}"), name)
