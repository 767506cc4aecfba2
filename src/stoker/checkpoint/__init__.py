"""What Stoker keeps on disk. docs/reference/formats.md describes each format.

`atomic` and `run_folder` import without PyTorch, so import the modules and not this package.
"""
