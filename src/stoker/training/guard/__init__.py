"""The guard against loss spikes, divergence and values that are not finite."""
