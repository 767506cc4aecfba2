"""The kinds of mixer and feed-forward, a file for each, and the norms and rotary positions that they share."""
