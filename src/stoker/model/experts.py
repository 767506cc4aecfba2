from stoker.model.layers.experts import MoE  # OLD

__all__ = ["MoE"]
