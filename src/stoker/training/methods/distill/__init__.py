"""`--teacher`: learning from another model's probabilities, from its layers, or from its answers."""
