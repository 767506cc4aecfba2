"""What Stoker keeps on disk. docs/formats.md describes each format.

`folder` and `run` import without PyTorch, so import the modules and not this package.
"""
