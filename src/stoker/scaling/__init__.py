"""`plan`, `sweep`, `fit` and `trends`: scaling laws, and what they predict for a budget."""
