from stoker.training.sizing import state_bytes

__all__ = ["state_bytes"]
