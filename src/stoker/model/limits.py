from stoker.model.checks import check_layers as require_kernels  # OLD

__all__ = ["require_kernels"]
