from stoker.training.budget import extend, undo_cooldown

__all__ = ["extend", "undo_cooldown"]
