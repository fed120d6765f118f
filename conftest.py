"""No test, nor a kernel that one starts, meets the user's progress or the model hub. It lies here to cover nbval."""

import gc
import os
import tempfile
from collections.abc import Generator
from pathlib import Path

import pytest

_FOLDER = tempfile.TemporaryDirectory(prefix="shardlens-progress-")
os.environ["SHARDLENS_PROGRESS"] = os.path.join(_FOLDER.name, "progress")
os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_CACHE=os.path.join(_FOLDER.name, "hub"))
_STARTUP = str(Path(__file__).parent / "tools" / "startup")
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [_STARTUP, os.environ.get("PYTHONPATH")]))
gc.set_threshold(100_000)  # As that folder does for the processes that this one starts.


def pytest_unconfigure() -> None:
    _FOLDER.cleanup()


def pytest_collectstart(collector: pytest.Collector) -> None:
    """Stored outputs are a plain install's. With a real compiler, a lesson that names a target only has to run."""
    if hasattr(collector, "compare_outputs"):
        from tools.lessons import differs_from_stored

        collector.compare_outputs &= not differs_from_stored(collector.path.read_text("utf-8"))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_setup(item: pytest.Item) -> Generator[None, None, None]:
    """nbval's kernels take unoptimized machine code, as the other tests do. The HLO is the same."""
    with pytest.MonkeyPatch.context() as patch:
        if item.path.suffix == ".ipynb":
            patch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
        return (yield)


@pytest.fixture(autouse=True)
def _fresh_progress(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("SHARDLENS_PROGRESS", os.path.join(tempfile.mkdtemp(dir=_FOLDER.name), "progress"))
