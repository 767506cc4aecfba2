"""The ways of training. Each gives the one loop its rows, its loss and its validation."""
