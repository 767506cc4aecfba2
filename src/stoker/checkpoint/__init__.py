"""What Stoker keeps on disk. docs/reference/formats.md describes each format.

`folder` and `run` import without PyTorch, so import the modules and not this package.
"""
