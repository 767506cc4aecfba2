from stoker.engine import NOT_FINITE  # OLD

__all__ = ["NOT_FINITE"]
