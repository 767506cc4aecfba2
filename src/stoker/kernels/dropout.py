from stoker.kernels.rng import salt_from_head

__all__ = ["salt_from_head"]
