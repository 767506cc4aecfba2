import gc
import os
import shutil
import signal
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from hypothesis import settings

import interpreter
from llama_cpp_oracle import library_path
from support import EXHAUSTIVE, GPU, ROOT, prose

# Only a test that asks for `own` kernels runs one on a CPU.
if not GPU:
    interpreter.switch_on()
# More threads only spin on models this small, and runs in two processes must round alike.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT / "src"), os.environ.get("PYTHONPATH")]))
# A shell starts its background jobs with Ctrl-C ignored, and some tests press it.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("quick")


def pytest_collection_modifyitems(items):
    """The longest test goes first, so that no worker is left alone with it at the end."""
    items.sort(key=lambda item: item.originalname != "test_every_kernel_compiles")


def _release_gpu_memory():
    gc.collect()
    torch.cuda.empty_cache()


def _require_the_whole_gpu(gib):
    if "PYTEST_XDIST_WORKER" in os.environ:  # the other workers would run out of memory
        pytest.skip("needs the GPU to itself, as in `make test-gpu`")
    _release_gpu_memory()
    if torch.cuda.mem_get_info()[0] < gib * 2**30:
        pytest.skip(f"needs {gib} GiB of free GPU memory")


def _require_oracle(name):
    """`make test-oracles` lists those that it installed, so that a broken installation cannot pass as a skip."""
    if name == "llama.cpp":
        found = library_path()
    elif name == "ollama":
        found = shutil.which(name)
    else:
        found = find_spec(name)
    if found:
        return
    if name in os.environ.get("STOKER_TEST_ORACLES", "").split():
        pytest.fail(f"{name} should have been installed, and is not found", pytrace=False)
    pytest.skip(f"needs {name}, which `make test-oracles` installs")


def pytest_runtest_setup(item):
    for oracle in item.iter_markers("oracle"):
        _require_oracle(*oracle.args)
    if item.get_closest_marker("gpu") and not GPU:
        pytest.skip("needs a CUDA GPU")
    if item.get_closest_marker("triton") and not find_spec("triton"):
        pytest.skip("needs Triton, which has no build for this platform")
    if item.get_closest_marker("fp8") and GPU and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("needs a GPU with FP8")
    if whole := item.get_closest_marker("whole_gpu"):
        _require_the_whole_gpu(**whole.kwargs)
    case = getattr(getattr(item, "callspec", None), "params", {})
    if case.get("dtype") == torch.float16 and case.get("layout", "dense") != "dense" and not (GPU or EXHAUSTIVE):
        pytest.skip("runs in `make test-all`")  # the interpreter is slow, and fp32 covers the strides
    torch.manual_seed(0)


def pytest_runtest_logfinish():
    """PyTorch keeps what a large test has freed, and the other workers share the card."""
    if torch.cuda.memory_reserved() > 2**30:
        _release_gpu_memory()


@pytest.fixture(scope="session")
def shared_data():
    folder = Path(os.environ.get("STOKER_TEST_DATA", ROOT.parent / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip(f"needs the public test data in {folder}; set STOKER_TEST_DATA")
    return folder


@pytest.fixture(scope="session")
def story(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "story.txt"
    path.write_text(prose(seed=0, sentences=1200), encoding="utf-8")
    return path


@pytest.fixture(scope="session")
def trained(story, tmp_path_factory):
    """A finished character-level run. Tests must not change it."""
    import stoker

    out = tmp_path_factory.mktemp("trained") / "run"
    return stoker.train(story, out, preset="tiny", steps=60, tokenizer="char", settings={"train.device": "cpu"})
