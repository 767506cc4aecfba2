"""The Triton kernels behind the ops of `stoker.kernels`. Only this package imports Triton.

An op imports its module here on first use, and nothing here imports an op. Each module states its mathematics, then
gives its kernels, whose names end in `_kernel`, and then the operators that launch them (see `library.py`).

Kernels compute in fp32 and index in 64 bits. A program is one instance of a kernel, and works on tiles of BLOCK_M rows
by BLOCK_N columns. Tile sizes follow from the shapes by fixed rules, so nothing waits on autotuning. A pointer
argument may be None, which compiles a variant without it. `d_x` is the gradient of the loss with respect to x.
"""
