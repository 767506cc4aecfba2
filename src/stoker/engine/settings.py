from stoker.engine import EngineSettings  # OLD

__all__ = ["EngineSettings"]
