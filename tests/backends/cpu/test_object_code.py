"""Compiling one step in several processes."""

import sys

import pytest

from ann.backends.cpu import jit, object_code
from ann.backends.cpu.scan import CompiledScan
from ann.backends.cpu.target import detect_host_target
from tests.steps import assert_identical, make_training_case

CASE = make_training_case([9, 20, 3], 13)


@pytest.fixture
def compile_and_run(monkeypatch):
    """Return a function that gives the results, and how many modules this process compiled."""
    monkeypatch.setenv("ANN_CACHE", "")
    monkeypatch.setattr(jit, "MIN_LINES_PER_PROCESS", 500)
    monkeypatch.setattr("ann.backends.cpu.scan.compile_program", jit.compile_program.__wrapped__)
    compile_module, texts = object_code._compile_module, []

    def record_module(text, spec):
        texts.append(text)
        return compile_module(text, spec)

    monkeypatch.setattr(object_code, "_compile_module", record_module)

    def run(max_threads):
        texts.clear()
        scan = CompiledScan(CASE.step, [CASE.state], detect_host_target(), max_threads)
        results = scan.run(CASE.shared, [CASE.feed])
        return (results, scan.states()), sum("@run_steps(" in text for text in texts)

    return run


def test_other_processes_compile_parts_with_identical_results(compile_and_run, monkeypatch):
    expected, _ = compile_and_run(1)
    objects, compile_part = [], object_code._compile_in_subprocess

    def record_object(text, spec):
        objects.append(code := compile_part(text, spec))
        return code

    monkeypatch.setattr(object_code, "_compile_in_subprocess", record_object)
    actual, local_count = compile_and_run(3)
    assert local_count == 1 and len(objects) == 2 and all(objects)
    assert_identical(actual, expected)


@pytest.mark.parametrize("name", ["python-missing", "frozen-application"])
def test_this_process_compiles_all_without_an_interpreter(
    compile_and_run, monkeypatch, tmp_path, name
):
    application = tmp_path / "frozen-application"
    application.write_text("#!/bin/sh\necho started\n")
    application.chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(tmp_path / name))
    assert compile_and_run(3)[1] == 3
