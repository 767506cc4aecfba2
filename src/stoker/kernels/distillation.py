from stoker.kernels.cross_entropy import SoftTargets, linear_distillation

__all__ = ["SoftTargets", "linear_distillation"]
