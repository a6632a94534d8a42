import signal
import subprocess
import sys
import time
from pathlib import Path

import joblib
import numpy as np
from click.testing import CliRunner

from app.cli import main
from tests.support import assert_within_bound

EMBED_COMMAND = [Path(sys.executable).with_name("isomap"), "embed"]


def run_embed(*arguments):
    handler = signal.getsignal(signal.SIGTERM)  # The command installs its own.
    try:
        return CliRunner().invoke(main, ["embed", *map(str, arguments)])
    finally:
        signal.signal(signal.SIGTERM, handler)


def test_embed_reads_a_model_file_and_a_csv(roll, roll_points, tmp_path, monkeypatch):
    joblib.dump(roll, tmp_path / "roll.joblib")
    np.savetxt(tmp_path / "in.csv", roll_points, delimiter=",")
    monkeypatch.chdir(tmp_path)
    result = run_embed("roll.joblib", "in.csv", "-o", "out.npy")
    assert (result.exit_code, result.stderr) == (0, "Wrote 50 rows to out.npy\n")
    assert_within_bound(np.load(tmp_path / "out.npy"), roll.transform(roll_points), roll.embedding_)


def test_embed_reports_an_invalid_row_in_one_line(converted_roll, tmp_path):
    (tmp_path / "in.csv").write_text("1,2,3\n4,5\n")
    result = run_embed(converted_roll, tmp_path / "in.csv", "-o", tmp_path / "out.csv")
    assert result.exit_code == 1
    assert result.stderr.startswith("Error: line 2 has 2 values")
    assert result.stderr.count("\n") == 1


def test_embed_removes_its_output_on_sigterm(converted_roll, tmp_path):
    np.lib.format.open_memmap(tmp_path / "in.npy", "w+", np.int8, (50_000_000, 3))
    with subprocess.Popen(
        [*EMBED_COMMAND, converted_roll, "in.npy", "-o", "out.csv"], cwd=tmp_path
    ) as process:
        while process.poll() is None and not any(
            path.stat().st_size for path in tmp_path.glob(".out*")
        ):
            time.sleep(0.02)
        process.terminate()
    assert process.returncode == 1
    assert [path.name for path in tmp_path.iterdir()] == ["in.npy"]
