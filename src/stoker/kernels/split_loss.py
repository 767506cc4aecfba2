from stoker.kernels.cross_entropy import vocab_parallel_cross_entropy as split_cross_entropy

__all__ = ["split_cross_entropy"]
