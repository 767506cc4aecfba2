from stoker.engine.sampling import with_defaults  # OLD

__all__ = ["with_defaults"]
