"""Triton's interpreter, which runs kernels on a CPU."""

import os
from importlib.util import find_spec


def switch_on():
    """Call it before a kernel is defined."""
    os.environ["TRITON_INTERPRET"] = "1"
    if find_spec("triton"):
        _prepare_each_module_once()


def _prepare_each_module_once():
    """A third of its time goes on patching `triton.language` at every call within a kernel. Once a launch is enough."""
    from triton.runtime import interpreter

    if not hasattr(interpreter, "_patch_lang"):  # a private name, and without it the tests are only slower
        return
    prepare, launch, prepared = interpreter._patch_lang, interpreter.GridExecutor.__call__, {}

    def prepare_once(function):
        module = id(function.__globals__)
        if module not in prepared:
            prepared[module] = prepare(function)
        return prepared[module]

    def launch_afresh(*arguments, **options):
        prepared.clear()
        return launch(*arguments, **options)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = prepare_once, launch_afresh
