"""The disk cache of machine code."""

import sys
import time

import numpy as np
import pytest

import ann
from ann.backends import open_backend
from ann.backends.cpu import cache, jit
from tests.datasets import make_blobs
from tests.steps import assert_identical, make_training_case


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("ANN_CACHE", str(tmp_path))
    return tmp_path / "compiled"


def test_cached_code_runs_without_recompiling(cache_directory, monkeypatch):
    case = make_training_case([5, 3], 4, step_count=2)
    jit.compile_program.cache_clear()
    first = case.run(open_backend("cpu"))
    jit.compile_program.cache_clear()
    monkeypatch.setattr("ann.backends.cpu.driver.emit_module", None)
    assert_identical(case.run(open_backend("cpu")), first)
    assert np.isfinite(first[1].loss).all()


def test_entry_follows_compiler_source(cache_directory, tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "SOURCE_DIRECTORIES", [tmp_path])
    monkeypatch.setattr(cache, "hash_source_files", cache.hash_source_files.__wrapped__)
    monkeypatch.setattr(cache, "LOAD_TIME", time.time() + 100)
    for source, expected in [("a", b"0"), ("b", b"1"), ("a", b"0")]:
        (tmp_path / "matmul.py").write_text(source)
        assert (
            cache.load_or_build("key", lambda: b"%d" % len(list(cache_directory.iterdir())))
            == expected
        )
    monkeypatch.setattr(cache, "LOAD_TIME", time.time() - 100)  # edited while the process runs
    assert cache.load_or_build("key", lambda: b"new") == b"new"


def test_entry_follows_edit_of_custom_activation(cache_directory):
    def train_weights(slope, compile):
        class Leaky:
            def value(self, xp, z):
                return xp.where(z > 0, z, slope * z)

            def derivative(self, xp, z, a):
                return xp.where(z > 0, xp.ones_like(z), slope)

        jit.compile_program.cache_clear()
        options = {"preset": "plain", "hidden": 4, "epochs": 1, "compile": compile}
        return ann.train(*make_blobs(), activation=Leaky(), **options).weights[0]

    for slope in (0.1, 0.9):
        np.testing.assert_allclose(
            train_weights(slope, True), train_weights(slope, False), atol=1e-4
        )


@pytest.mark.parametrize("corrupt", [lambda b: b[:-1], lambda b: b"", lambda b: b[:-1] + b"?"])
def test_corrupt_entry_is_replaced(cache_directory, corrupt):
    cache.load_or_build("source", lambda: b"first")
    [path] = cache_directory.iterdir()
    path.write_bytes(corrupt(path.read_bytes()))
    assert cache.load_or_build("source", lambda: b"second") == b"second"
    assert cache.load_or_build("source", lambda: b"third") == b"second"
    assert cache.load_or_build("another source", lambda: b"third") == b"third"


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no POSIX permission bits")
def test_world_writable_directory_is_ignored(cache_directory):
    cache.load_or_build("source", lambda: b"first")
    cache_directory.chmod(0o777)
    assert cache.load_or_build("source", lambda: b"second") == b"second"


@pytest.mark.parametrize("setting", ["", "/dev/null/cache"])
def test_missing_directory_disables_cache(setting, monkeypatch):
    monkeypatch.setenv("ANN_CACHE", setting)
    assert [cache.load_or_build("source", code.encode) for code in "ab"] == [b"a", b"b"]


def test_entry_count_is_bounded(cache_directory, monkeypatch):
    monkeypatch.setattr(cache, "MAX_ENTRIES", 4)
    for index in range(20):
        cache.load_or_build(str(index), bytes)
    assert 0 < len(list(cache_directory.iterdir())) <= 4
