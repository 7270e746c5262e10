"""What wakes the user of a real job, and what does not."""

import sys
from pathlib import Path

import pytest
from support import Run, gpumon, grid_spec

ALERT = 'echo "$GPUMON_LEVEL $GPUMON_KIND" >> alerts'
GROW = """
import os, time
hoard = []
while not os.path.exists("alerts") and len(hoard) < 400:
    hoard.append(b"x" * (1 << 20))
    time.sleep(0.04)
"""
JUMP = """
import os, time
hoard = b"x" * (200 << 20)
for _ in range(600):
    os.path.exists("alerts") or time.sleep(0.1)
"""


def wrap(code, *options, expect=0):
    Path("job.py").write_text(code)
    command = ("run", "--out", "run", "--on-alert", ALERT, *options, "--", sys.executable, "job.py")
    return gpumon(*command, expect=expect)


def alerts():
    return Path("alerts").read_text().splitlines()


def test_a_fast_leak_is_an_alarm_long_before_its_limit():
    said = wrap(GROW, "--max-total", "450M", "--interval", 0.2).stderr
    report = Run("run").report()
    (leak,) = report["findings"]
    assert alerts() == ["alarm leak"] and leak["level"] == "alarm"
    assert (
        leak["first_alert_s"] <= leak["alarm_s"] and report["host"]["peak_total_bytes"] < 400 << 20
    )
    assert "▲ job.py" in said and "worker" not in said and "--max-total" not in said


@pytest.mark.parametrize("options", [(), ("--restarts", 1)], ids=["watched", "restarted"])
def test_passing_the_max_total_is_an_alarm(options):
    code = f"import os; os.path.exists('once') and exit(); os.mkdir('once')\n{JUMP}"
    wrap(code, "--max-total", "150M", *options)
    assert set(alerts()) == {"alarm pressure"}


def test_a_sweep_that_passes_its_max_total_is_an_alarm(tmp_path, tune):
    spec = grid_spec(tmp_path, 2, "leak(200); time.sleep(1.5)")
    tune(spec, "--workers", 1, "--max-total", "250M", "--no-guard", "--on-alert", ALERT)
    assert "alarm pressure" in alerts()


def test_a_mapped_file_that_is_read_wakes_nobody():
    with Path("big.bin").open("wb") as file:
        file.truncate(240 << 20)
    code = """
import mmap, time
with open("big.bin", "rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
    for at in range(0, len(data), 2 << 20):
        data[: at + (2 << 20) : 4096]  # from the start, since the kernel may have dropped pages
        time.sleep(0.06)
"""
    assert "▲" not in wrap(code, "--max-total", "200M", "--interval", 0.2).stderr
    assert not Path("alerts").exists() and Run("run").state.host.peak_total_bytes > 200 << 20
