import gc

import pytest
import torch

from tests.gpu.support import ON_CUDA, shares_of_limits
from toolkit import RecipeConfig


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    shares_of_limits.clear()
    try:
        return (yield)
    finally:
        if shares_of_limits:
            item.user_properties.append(("error", f"{max(shares_of_limits):.0%} of its limit"))


@pytest.fixture(autouse=True)
def _a_usable_device():
    yield
    if ON_CUDA:
        try:
            torch.cuda.synchronize()
        except RuntimeError as error:  # It stays for the rest of the process, and every later test would repeat it.
            pytest.exit(f"CUDA has failed, so the rest of this part cannot run: {error}", 1)
        gc.collect()
        torch.cuda.empty_cache()


@pytest.fixture
def hooks(monkeypatch):
    """A list of hooks that every recipe in this process adds to its own."""
    added, monitors = [], RecipeConfig.monitors
    monkeypatch.setattr(RecipeConfig, "monitors", lambda config: [*monitors(config), *added])
    return added


@pytest.fixture
def compiler():
    """With no graphs from earlier tests. On a CPU the graphs are traced, and Inductor is left out for its time."""
    torch.compiler.reset()
    stance = torch.compiler.set_stance("default", force_backend=None if ON_CUDA else "aot_eager")
    with stance, torch._dynamo.config.patch(fail_on_recompile_limit_hit=True):
        yield
