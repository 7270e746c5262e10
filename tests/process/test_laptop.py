import os
import shlex
import subprocess
import sys
from pathlib import Path

TESTS = Path(__file__).parent.parent


def test_the_viewer_needs_nothing_that_only_linux_has(tmp_path):
    stored = shlex.quote(str(TESTS / "data" / "format-1"))
    lines = [
        "list",
        f"report {stored}",
        f"export {stored} -o trials.csv",
        f"open {stored}",
    ]
    refused = ["tune", "run -- true", f"attach {os.getpid()}", "doctor", "desktop"]
    done = subprocess.run(
        [sys.executable, TESTS / "laptop.py", *refused, *lines],
        capture_output=True,
        text=True,
        timeout=90,
    )
    assert "Traceback" not in done.stderr, done.stderr
    endings = [line for line in done.stdout.splitlines() if ": exit " in line]
    assert endings == [
        *(f"{line}: exit 1" for line in refused),
        *(f"{line}: exit 0" for line in lines),
    ], done.stderr
    assert done.stderr.count("only on Linux") + done.stderr.count("only for Linux") == len(refused)
    assert "– gpumon" in done.stdout
