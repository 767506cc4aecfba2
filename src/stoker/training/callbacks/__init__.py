"""What watches the training loop: logs, validation, samples, checkpoints and measurements."""
