import gc
import logging
import os
import runpy
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import pytest
import torch

from tests.support import ROOT, prose

torch.set_num_threads(1)
QUICK_TESTS_PER_FILE = 2


def pytest_addoption(parser):
    parser.addoption("--device", choices=("cuda", "cpu"), help="Run tests/gpu there, as `make test-gpu` does.")
    parser.addoption("--fresh", action="store_true", help="Start a new interpreter for every process, not a fork.")
    parser.addoption("--quick", action="store_true", help="Run a few tests of each file, as `make quick` does.")


def pytest_configure(config):
    modules = tempfile.TemporaryDirectory()  # A process can import `evaluate` scripts from only one such folder.
    config.add_cleanup(modules.cleanup)
    os.environ["HF_MODULES_CACHE"] = modules.name
    device = config.getoption("--device")
    if device != "cuda":  # Most tests compare exactly with a reference on the CPU.
        os.environ.update(CUDA_VISIBLE_DEVICES="", ACCELERATE_USE_CPU="true")
    elif not torch.cuda.is_available():
        raise pytest.UsageError(f"--device cuda: torch {torch.__version__} sees no CUDA GPU.")
    if device:  # A GPU machine need not have these, so nothing in the check may come to rely on them.
        sys.modules.update(datasets=None, evaluate=None)
    forks = sys.platform == "linux" and device != "cuda" and not config.getoption("--fresh")
    os.environ["TESTS_FORK"] = str(int(forks))


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    if item.path.is_relative_to(ROOT / "tests/gpu") and not item.config.getoption("--device"):
        pytest.skip("run by `make test-gpu`")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    """`--quick` takes the first case of each file's first few tests, without the `slow`, and all that are `quick`."""
    if not config.getoption("--quick"):
        return
    chosen, others, taken = [], [], defaultdict(set)
    for item in items:
        names = taken[item.path]
        is_next = len(names) < QUICK_TESTS_PER_FILE and item.originalname not in names
        if item.get_closest_marker("quick"):
            chosen.append(item)
        elif is_next and not item.get_closest_marker("slow"):
            names.add(item.originalname)
            chosen.append(item)
        else:
            others.append(item)
    config.hook.pytest_deselected(items=others)
    items[:] = chosen


def pytest_collection_finish():
    gc.freeze()  # Each full collection would walk the million objects that the libraries made on import.
    gc.set_threshold(20_000)


@pytest.fixture(autouse=True, scope="session")
def _private_cache(tmp_path_factory):
    os.environ.update(XDG_CACHE_HOME=str(tmp_path_factory.mktemp("cache")), HF_HUB_OFFLINE="1")


@pytest.fixture(autouse=True)
def _outside_a_notebook(request, monkeypatch):
    """An earlier test may have imported ipykernel, and in a notebook warnings go to standard output."""
    if "capsys" in request.fixturenames:
        monkeypatch.delitem(sys.modules, "ipykernel", raising=False)


@pytest.fixture
def said():
    """The messages so far, as one text."""
    messages = []
    handler = logging.Handler(logging.INFO)
    handler.emit = lambda record: messages.append(record.getMessage())
    logging.getLogger("toolkit").addHandler(handler)
    yield lambda: "\n".join(messages)
    logging.getLogger("toolkit").removeHandler(handler)


@pytest.fixture
def recipe(monkeypatch, tmp_path):
    """Run a real recipe in this process, from a folder that holds prose.txt. Returns its exit status."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "prose.txt").write_text(prose(3000))

    def run(flags, name="pretrain", folder=ROOT / "recipes"):
        path = str(Path(folder, f"{name}.py").resolve())
        monkeypatch.setattr(sys, "argv", [path, *(flags.split() if isinstance(flags, str) else map(str, flags))])
        try:
            runpy.run_path(path, run_name="__main__")
        except SystemExit as exit:
            return exit.code
        return 0

    return run
