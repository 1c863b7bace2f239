import logging
import os
import signal
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings

from ann import load_data
from ann.backends.cpu import jit
from ann.data import memory

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")

ROOT = Path(__file__).resolve().parents[1]


def pytest_configure(config):
    if not hasattr(config, "workerinput"):  # xdist workers inherit these variables
        directory = tempfile.TemporaryDirectory(prefix="ann-tests-")
        config.add_cleanup(directory.cleanup)
        os.environ["ANN_CACHE"] = directory.name
        # Its threads would spin on the other workers' cores.
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    else:  # the other workers use every core, so compiling in several processes only adds work
        jit.MIN_LINES_PER_PROCESS = 10**9
    # A shell's background jobs ignore SIGINT, and their child processes inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def shared_data():
    """The directory of real data sets, which is outside the repository."""
    directory = Path(os.environ.get("ANN_SHARED", ROOT.parent / "shared")) / "data"
    if not directory.is_dir():
        pytest.skip(f"no real data at {directory}; set ANN_SHARED")
    return directory


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """In the project's CI, only a test that needs a real GPU may skip."""
    report = yield
    forbid_skips = os.environ.get("ANN_NO_SKIPS") and not item.get_closest_marker("gpu")
    if forbid_skips and report.skipped and not hasattr(report, "wasxfail"):
        report.outcome = "failed"
        report.longrepr = f"skipped in CI: {report.longrepr}"
    return report


@pytest.fixture
def get_log_text(caplog):
    """Return a function that returns all log messages so far."""
    caplog.set_level(logging.INFO, "ann")
    return lambda: "\n".join(caplog.messages)


@pytest.fixture
def write_file(tmp_path):
    """Return a function that writes text or bytes to a file, and returns its path."""

    def write(content, name="data.csv"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write


@pytest.fixture
def load_streamed(monkeypatch):
    """Return a `load_data` that keeps all data on disk, with small chunks and samples."""

    def load(*arguments, **options):
        with monkeypatch.context() as patch:
            patch.setattr(memory, "fits_in_memory", lambda required_bytes: False)
            return load_data(*arguments, **options)

    monkeypatch.setattr(memory, "CHUNK_BYTES", 2**14)
    monkeypatch.setattr(memory, "MAX_SAMPLE_ROWS", 200)
    return load
