"""The spec and commands of docs/walkthrough.md, run as a reader would paste them."""

import os
import re
import subprocess
import sys
from pathlib import Path

from support import GIB, MIB, Run, wait_for

from gpumon.protocol.events import Trial

PAGE = (Path(__file__).parents[2] / "docs" / "walkthrough.md").read_text()


def blocks(language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGE, re.DOTALL | re.MULTILINE)


def paste(block):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    return subprocess.Popen(["sh", "-ec", block], text=True, **pipes)


def output(process, expect=0):
    text = process.communicate()[0]
    assert process.returncode == expect, text
    return text


def test_the_walkthrough_works_when_pasted(monkeypatch):
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    (spec,) = blocks("python")
    Path("spec.py").write_text(spec)
    start, alert, evening, cap, morning, events, winners, share, debug, cause = blocks("sh")
    output(paste(start))
    run, alerts = Run("sweep"), Path("alerts.txt")

    trials = wait_for(lambda: len(done := run.events(Trial)) >= 60 and done, 180)
    assert trials[59].rss_bytes - trials[3].rss_bytes > 70 * MIB
    wait_for(lambda: ("leak", "Workers") in run.state.findings, 180)
    # The alarm would take minutes more, so a lower limit brings it forward.
    run.ctl("set", "--max-total", int(run.report()["host"]["total_bytes"] / 0.8))
    wait_for(lambda: alerts.exists() and alerts.read_text())
    assert "Worker 1 leaks" in output(paste(alert))
    run.ctl("set", "--max-total", "2G")
    assert " / 800 candidates" in output(paste(evening))
    assert output(paste(cap)) == "Set max RSS 1.25 GiB.\n"
    assert run.report()["run"]["limits"]["max_rss_bytes"] == 1.25 * GIB

    # The night is cut short, with a restart on request in place of those that the cap would make.
    run.ctl("restart-workers", "--now")
    wait_for(lambda: run.notices("restart"))
    run.ctl("stop")
    short_sweep = paste(cause.replace("--trials 100", "--trials 4"))
    assert "RuntimeError: shape" in output(paste(morning))
    assert "Worker 1 restarted" in output(paste(events))
    assert output(paste(winners)).count("triton.Config({'rows': ") == 4
    assert output(paste(share)).count("Wrote ") == 3
    assert "shape '[-1, 128, 512]' is invalid" in output(paste(debug), expect=1)

    assert "4 / 4 candidates" in output(short_sweep)
