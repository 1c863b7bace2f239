import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import ann
from ann.cli.main import main
from tests.examples import assert_same_metrics

SCRIPT = [sys.executable, Path(__file__).resolve().parents[2] / "scripts" / "train.py"]
QUICK_ARGUMENTS = ["--preset", "classic", "--epochs", "2"]


def test_script_without_gpu_falls_back_to_cpu_and_writes_run(tmp_path):
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    command = [*SCRIPT, *QUICK_ARGUMENTS, "--device", "cuda"]
    process = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert process.returncode == 0
    assert "Cannot use cuda" in process.stderr
    assert "\r" not in process.stderr  # no progress bar without a terminal

    [output_directory] = (tmp_path / "runs").iterdir()
    assert sorted(path.name for path in output_directory.iterdir()) == [
        "checkpoint.safetensors",
        "metrics.json",
        "model.safetensors",
        "report.html",
    ]
    metrics = json.loads((output_directory / "metrics.json").read_text())
    assert (metrics["device"], metrics["compiled"]) == ("cpu", True)
    assert [record["epoch"] for record in metrics["history"]] == [1, 2]
    assert_same_metrics(
        metrics["test"], ann.load(output_directory).evaluate(ann.load_data("sample"))
    )
    for record in metrics["history"]:
        assert f"test accuracy {record['test_accuracy']:.2%}" in process.stdout
    for name, counts in metrics["test"]["per_class"].items():
        assert f"{name}  {counts['correct']}/{counts['total']}" in process.stdout


def test_options_override_preset(tmp_path):
    options = "--hidden 7,5 --activation tanh,relu --classes 3,5 --batch-size full --no-compile"
    assert main(["train", *QUICK_ARGUMENTS, *options.split(), "--out", str(tmp_path)]) == 0
    model = ann.load(tmp_path)
    assert [weights.shape for weights in model.weights] == [(784, 7), (7, 5), (5, 2)]
    assert (model.classes.tolist(), model.metrics["compiled"]) == ([3, 5], False)
    assert model.settings.learning_rate == 1


def test_sweep_prints_chosen_trial(tmp_path, capsys):
    assert (
        main(["train", *QUICK_ARGUMENTS, "--learning-rate", "0.001,1", "--out", str(tmp_path)]) == 0
    )
    rows = [line.split() for line in capsys.readouterr().out.splitlines() if "chosen" in line]
    assert [row[0] for row in rows] == ["1"]


def test_data_without_test_split_gets_default_holdout(tmp_path, capsys):
    rows = "".join(f"{i % 2 + i / 1000},{'ab'[i % 2]}\n" for i in range(100))
    (tmp_path / "rows.csv").write_text("size,label\n" + rows)
    paths = ["--data", str(tmp_path / "rows.csv"), "--out", str(tmp_path)]
    assert main(["train", *paths, *QUICK_ARGUMENTS]) == 0
    assert "20 of 100 rows are held out" in capsys.readouterr().err
    per_class = ann.load(tmp_path).metrics["test"]["per_class"]
    assert [counts["total"] for counts in per_class.values()] == [10, 10]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--data nowhere", "nowhere"),
        ("--batch-size 0", "--batch-size must be"),
        ("--activation rellu", "--activation must be"),
        ("--device cuda:99 --no-fallback", "Cannot use cuda:99"),
        ("--preset plain --learning-rate 1e30 --no-compile", "diverged in epoch 1"),
    ],
)
def test_failure_exits_1_with_message_and_no_files(arguments, message, tmp_path, capsys):
    assert main(["train", *arguments.split(), "--out", str(tmp_path / "new/run")]) == 1
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_usage_error_exits_2():
    with pytest.raises(SystemExit, match="2"):
        main(["train", "--epoch", "3"])


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
def test_sigint_saves_model_and_exits_130(tmp_path):
    command = [*SCRIPT, "--preset=classic", "--epochs=99999", "--device=cpu", "--out", tmp_path]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **pipes) as process:
        assert process.stdout.readline().startswith("epoch   1")
        process.send_signal(signal.SIGINT)
        stderr = process.communicate(timeout=60)[1]
    assert process.returncode == 130
    assert "Interrupted" in stderr
    assert "Traceback" not in stderr
    assert ann.load(tmp_path).metrics["test"]["accuracy"] > 0.5


def test_devices_lists_cpu_and_cuda(capsys):
    assert main(["devices"]) == 0
    cpu, cuda, *_ = capsys.readouterr().out.splitlines()
    assert cpu.startswith("cpu   ready")
    assert cuda.startswith("cuda  ")


def test_closed_stdout_still_saves_model(tmp_path):
    command = [*SCRIPT, *QUICK_ARGUMENTS, "--no-compile", "--limit=200", "--out", tmp_path]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        process.stdout.close()
    assert (process.returncode, len(ann.load(tmp_path).history)) == (0, 2)


def test_report_command_includes_start_model(tmp_path):
    first, second = str(tmp_path / "first"), tmp_path / "second"
    arguments = ["train", *QUICK_ARGUMENTS, "--no-compile", "--limit=200"]
    assert main([*arguments, "--out", first]) == 0
    assert main([*arguments, "--start", first, "--out", str(second)]) == 0
    assert f"--start {first}" in (second / "report.html").read_text()


@pytest.mark.parametrize(("epochs", "expected"), [(130, [99, 100, 130]), (200, [99, 100, 200])])
def test_last_epoch_is_printed_once(epochs, expected, tmp_path, capsys):
    np.savez(tmp_path / "rows.npz", x=np.eye(20, 3), y=np.arange(20) % 2)
    options = f"train --preset plain --no-compile --no-report --epochs {epochs}".split()
    assert main([*options, f"--data={tmp_path / 'rows.npz'}", f"--out={tmp_path / 'run'}"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert [int(line.split()[1]) for line in lines if line.startswith("epoch")][-3:] == expected
