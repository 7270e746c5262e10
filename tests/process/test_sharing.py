"""Exports and secrets, with the real command and a real backend."""

import os
import signal
import struct
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import reference
from small_runs import command
from support import GPUMON, Run, gpumon, grid_spec, reached, wait_for

from gpumon.sources.opening import open_source

JOB = """
import os, sys, time
print("started", flush=True)
while not os.path.exists("go"):
    time.sleep(0.01)
print(sys.argv, sys.argv[2], os.environ["HF_TOKEN"], "visible", flush=True)
raise RuntimeError("refused: " + os.environ["HF_TOKEN"])
"""


def test_no_secret_of_a_job_reaches_its_run_or_archive(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "SECRET-in-variable")
    Path("job.py").write_text(JOB)
    options = ["--out", "run", "--on-alert", "true SECRET-in-alert"]
    job = [sys.executable, "job.py", "--password", "SECRET-in-argument"]
    with subprocess.Popen(
        [*GPUMON, "run", *options, "--", *job], stdout=subprocess.PIPE
    ) as wrapper:
        try:
            wrapper.stdout.readline()
            Run("run").until(lambda state: state.log.outputs)
        finally:
            Path("go").touch()
        assert b"SECRET-in-variable" in wrapper.stdout.read()  # the job's own output is untouched
    state = Run("run").finish()
    assert "*** *** visible" in "".join(each.text for _, each in state.log.outputs)
    files = [each for each in Path("run").rglob("*") if each.is_file()]
    assert [each for each in files if b"SECRET" in each.read_bytes()] == []
    assert [each for each in files if each.stat().st_mode & 0o077] == []


def test_a_live_run_is_named_archived_and_drawn_but_not_deleted(tmp_path, start):
    run = start(grid_spec(tmp_path, 5, "if i == 3: wait_at('gate')"), "--workers", 1)
    reached(tmp_path, "gate")
    command("annotate", run.path, "--name", "halfway")
    assert "still going" in command("delete", run.path, "--yes", expect=2)
    command("export", run.path, "-o", "live.gpumon")
    copy = open_source("live.gpumon")
    state = copy.snapshot()
    assert (copy.origin.title, state.state, state.done) == ("halfway", "interrupted", 3)
    assert "still going" in state.status.reason
    assert "--workers 1" in copy.origin.provenance["command"]
    with zipfile.ZipFile("live.gpumon") as packed:
        assert b"socket" not in packed.read("status.json")
    gpumon("export", run.path, "-o", "plots.png", env={**os.environ, "QT_QPA_PLATFORM": "xcb"})
    head = Path("plots.png").read_bytes()[:24]
    assert head.startswith(b"\x89PNG")
    assert min(struct.unpack(">II", head[16:])) > 500
    listing = {**os.environ, "PYTHONPROFILEIMPORTTIME": "1"}
    imported = gpumon("export", run.path, "-o", "trials.parquet", env=listing).stderr
    assert ("pyarrow.lib" in imported, "pandas.core" in imported) == (True, False)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=["int", "term"])
def test_a_signal_cancels_an_export_and_leaves_no_file(tmp_path, number):
    run = reference.store(tmp_path / "run", reference.events(1, 1))
    journal = run.journal.read_bytes().splitlines(keepends=True)
    sample = next(line for line in journal if b'"sample"' in line)
    run.journal.write_bytes(b"".join(journal[:-1]) + sample * 20_000)
    (out := tmp_path / "out").mkdir()
    arguments = [*GPUMON, "export", run.path, "--table", "samples", "-o", out / "samples.csv"]
    with subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True) as export:
        wait_for(lambda: any(each.stat().st_size for each in out.iterdir()))
        export.send_signal(number)
        assert "Cancelled" in export.stderr.read()
    assert (export.returncode, list(out.iterdir())) == (1, [])
