from stoker.training.budget import MANY_EPOCHS, MANY_TUNING_EPOCHS, Budget, Epochs

__all__ = ["MANY_EPOCHS", "MANY_TUNING_EPOCHS", "Budget", "Epochs"]
