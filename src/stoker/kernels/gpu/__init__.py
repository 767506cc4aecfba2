"""The Triton kernels, each registered as a `torch.library.custom_op` with a fake and its gradient.

Only this package imports Triton, and only on first use. Kernels compute in fp32 and index in 64 bits.
Tile sizes follow from the shapes by fixed rules, so nothing waits on autotuning.
"""
