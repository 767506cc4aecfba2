"""For the worker, until it calls create_method."""

from stoker.checkpoint.run_folder import RunFolder
from stoker.training.methods.base import method_for
from stoker.training.resolve import rank_device


def grpo_method(settings, data, function):
    device = rank_device(settings, 0, 1)
    return method_for(settings, data, RunFolder(data.folder.parent), device, {"reinforce.reward": function})


# ruff: noqa: ANN001, ANN201, ANN202, ANN204, RUF100
