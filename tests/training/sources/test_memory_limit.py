"""Training on files that exceed a real memory limit."""

import json
import os
import subprocess
import sys

import pytest

from scripts.bench.scale_memory import link_shards, write_sorted_data

MEMORY_LIMIT_BYTES = 500_000_000
SCRIPT = f"""
import resource, sys
resource.setrlimit(resource.RLIMIT_DATA, ({MEMORY_LIMIT_BYTES}, {MEMORY_LIMIT_BYTES}))
from ann.cli.main import main
from scripts.bench.measure import get_peak_memory
from ann.training.sources import row_store
row_store.WINDOW_BYTES //= 8
assert main() == 0
print(get_peak_memory())
"""
OPTIONS = "--preset plain --hidden none --epochs 1 --validation 0.01 --threads 1 --no-report"


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's RLIMIT_DATA")
@pytest.mark.parametrize("groups_duplicates", [False, True])
def test_peak_memory_is_constant_when_rows_quadruple(groups_duplicates, tmp_path, request):
    """The rows are narrow, so that even one index per row would raise the peak."""
    write_sorted_data(tmp_path / "shard", row_count=1_000_000, column_count=8)
    flags = OPTIONS.split() + ([] if groups_duplicates else ["--group-column", "none"])
    tolerance = 0.02 if groups_duplicates else 0  # groups are held out by a threshold on a hash
    peaks = []
    for shard_count in (3, 13):
        data, out = (
            link_shards(tmp_path / "shard", tmp_path / str(shard_count), shard_count),
            tmp_path / "run",
        )
        out = out / str(shard_count)
        result = subprocess.run(
            [sys.executable, "-c", SCRIPT, "train", "--data", data, "--out", out, *flags],
            env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
            cwd=request.config.rootpath,
            capture_output=True,
            text=True,
        )
        assert result.returncode == 0, result.stderr
        metrics = json.loads((out / "metrics.json").read_text())
        assert metrics["streamed"]
        assert metrics["test"]["total"] == pytest.approx(shard_count * 200_000, rel=tolerance)
        assert metrics["test"]["accuracy"] > 0.7
        peaks.append(int(result.stdout.split()[-1]))
    assert sum(file.stat().st_size for file in data.iterdir()) > MEMORY_LIMIT_BYTES
    assert peaks[1] < peaks[0] + 20_000_000
