import os
import shutil
import subprocess
import sys
from pathlib import Path

import reference
from support import LOGS

from gpumon.runlog.home import home

TESTS = Path(__file__).parent.parent


def test_the_viewer_needs_nothing_that_only_linux_has(tmp_path, monkeypatch):
    reference.store(
        home() / "runs" / "sealed", reference.events(60, 90, workers=2, gpus=1), 1 << 14
    )
    Path("ssh").write_text(f"#!/bin/sh\nexec '{sys.executable}' -m gpumon serve\n")
    Path("ssh").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    shutil.copytree(TESTS / "data" / "format-1", home() / "runs" / "sums")
    shutil.copy(LOGS / "tinygrad-steps.log", "steps.log")
    Path("memory.csv").write_text("seconds,rss (MiB)\n" + "".join(f"{n},{n}\n" for n in range(99)))
    refused = ["tune", "run -- true", f"attach {os.getpid()}", "resume sums", "doctor", "desktop"]
    lines = [
        "--help",
        "list",
        "annotate sums --note µ",
        *(f"export sums -o sums.{end}" for end in ("csv", "parquet", "html", "trace.json")),
        "export sums -o sums.gpumon",
        *(f"report {name}" for name in ("sums", "sums.gpumon", "sums.parquet", "steps.log")),
        "report memory.csv --max-total 1G",
        "compare sealed sums.gpumon",
        "list server:",
        "export server:sealed -o sealed.gpumon",
        "delete sums --yes",
        "open sealed.gpumon sums.gpumon",
    ]
    done = subprocess.run(
        [sys.executable, "-X", "warn_default_encoding", TESTS / "laptop.py", *refused, *lines],
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert [line for line in done.stdout.splitlines() if ": exit " in line] == [
        *(f"{line}: exit 1" for line in refused),
        *(f"{line}: exit 0" for line in lines),
    ], done.stderr
    assert done.stderr.count("Linux") == len(refused)
    assert "sums – gpumon" in done.stdout
