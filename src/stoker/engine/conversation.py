from stoker.engine import Conversation  # OLD

__all__ = ["Conversation"]
