"""A training step's FLOPs, memory and time, from a model's shape, a card and a parallel layout."""
