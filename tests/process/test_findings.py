"""The guard, findings and alerts, with real leaks in real workers."""

import json
import os
from pathlib import Path

import psutil
import pytest
from support import MIB, Run, gpumon, grid_spec, is_running, reached, wait_for, write_spec

from gpumon.findings.kinds import in_words
from gpumon.protocol.events import Found

ALERT = "env | grep ^GPUMON_ > alert-$GPUMON_KIND; echo $GPUMON_KIND >> alerts"


def lines(name):
    return Path(name).read_text().splitlines() if Path(name).exists() else []


def test_a_sweep_that_leaks_ten_times_its_cgroup_finishes_with_no_flags(tmp_path, small_cgroup):
    spec = grid_spec(tmp_path, 125, "leak(20)")
    gpumon("tune", spec, "--out", "run", preexec_fn=small_cgroup)
    run = Run("run")
    run.assert_each_once(125)
    report = run.report()
    assert report["host"]["oom_kills"] == 0 and not run.notices("crash", "kill")
    (leak,) = [each for each in report["findings"] if each["kind"] == "leak"]
    assert leak["bytes_per_trial"] == pytest.approx(20 * MIB, rel=0.05)


def test_the_guard_holds_max_total_and_can_be_turned_off(tmp_path, tune):
    spec, options = grid_spec(tmp_path, 30, "leak(20)"), ("--max-total", "300M", "--interval", 0.02)
    run = tune(spec, *options)
    run.assert_each_once(30)
    assert run.state.host.peak_total_bytes < 300 * MIB and run.notices("restart")
    assert "The job holds" not in run.stderr
    run = tune(spec, *options, "--no-guard")
    assert run.state.host.peak_total_bytes > 500 * MIB and not run.notices(
        "restart", "kill", "shrink"
    )
    assert run.stderr.count("▲ The job holds") in (1, 2)  # nearly full, and past the limit


def test_the_pool_shrinks_for_large_candidates_and_grows_back(tmp_path, start):
    setup = "big = b'x' * (100 << 20) if not (HERE / 'small').exists() else None; time.sleep(0.05)"
    run = start(grid_spec(tmp_path, 10**6, setup), "--workers", 4, "--max-total", "350M")
    run.until(lambda state: state.allowed_workers and len(state.processes.workers) < 4)
    assert run.state.limits.workers == 4
    (tmp_path / "small").touch()
    run.ctl("set", "--max-total", "2G")
    state = run.until(
        lambda state: len(state.processes.workers) == 4 and state.allowed_workers is None
    )
    assert state.trials.statuses.keys() == {"ok"} and run.notices("shrink") and run.notices("grow")


def test_only_the_candidate_that_cannot_fit_alone_is_blamed(tmp_path, tune):
    setup = """
    mine = []
    while i == 3 or (i == 4 and len(mine) < 12):
        mine.append(b"x" * (10 << 20))
        time.sleep(0.01)
    """
    run = tune(grid_spec(tmp_path, 8, setup), "--workers", 2, "--max-total", "300M")
    statuses = {i: outcome.status for i, outcome in run.outcomes("i").items()}
    assert statuses == dict.fromkeys(range(8), "ok") | {3: "out_of_memory"}
    assert any("i=3 was ended" in in_words(found).message for found in run.events(Found))


def test_a_total_that_one_worker_cannot_meet_is_refused(tmp_path, tune):
    assert "cannot hold" in tune(grid_spec(tmp_path, 1), "--max-total", "20M", expect=2).stderr


def test_a_note_is_alerted_once_on_request_with_its_details_as_data(tmp_path, start, monkeypatch):
    (tools := tmp_path / "bin").mkdir()
    (tools / "notify-send").write_text(f'#!/bin/sh\nprintf "%s\\n" "$@" >> {tmp_path}/notified\n')
    (tools / "notify-send").chmod(0o755)
    monkeypatch.setenv("PATH", str(tools), prepend=os.pathsep)
    monkeypatch.setenv("DISPLAY", ":none")
    body = """
    @gpumon.kernel(space={"mib": [0, 2], "i": range(10**5)})
    def k(config, shape, device):
        leak(config["mib"])
        time.sleep(0.05)
        return work
    """
    options = ("--workers", 1, "--seed", 1, "--on-alert", ALERT, "--alert-on", "notes")
    run = start(write_spec(tmp_path, body), *options)
    wait_for(lambda: lines("alerts") and lines("notified"), 120)
    details = dict(line.split("=", 1) for line in lines("alert-leak"))
    assert details["GPUMON_RUN_PATH"] == str(run.path) and int(details["GPUMON_LIMIT_IN_S"]) > 0
    assert details["GPUMON_MESSAGE"].startswith("Worker 1 is growing")
    assert details["GPUMON_LEVEL"] == "note"
    report = run.report()
    (finding,) = report["findings"]
    assert finding["bytes_per_trial"] == pytest.approx(MIB, rel=0.3)
    assert finding["limit_range_s"][0] <= finding["limit_in_s"] <= finding["limit_range_s"][1]
    assert report["causes"]["by_left"][0]["values"] == {"mib": 2}
    assert {
        each["series"].partition(":")[0] for each in report["verdicts"] if each["bytes_per_s"]
    } <= {"worker", "job"}
    run.ctl("restart-workers")
    run.until(lambda state: not state.findings["leak", "Workers"].found.active)
    run.ctl("stop")
    assert lines("alerts") == ["leak"] and lines("notified").count("spec: leak") == 1


def test_a_stall_names_the_child_and_a_job_s_text_is_never_run(tmp_path, start):
    body = """
    @gpumon.kernel(space={"name": ["$(touch owned); `touch owned`"]})
    def k(config, shape, device):
        subprocess.run(["sleep", "600"])
    """
    alerts = ("--alert-on", "notes", "--on-alert", f"{ALERT}; exit 3")
    run = start(write_spec(tmp_path, body), "--timeout", 3, *alerts)
    state = run.finish()
    (details,) = [line for line in lines("alert-stall") if line.startswith("GPUMON_MESSAGE=")]
    assert "`sleep 600`, is idle" in details and "$(touch owned)" in details
    assert not (tmp_path / "owned").exists()
    assert not state.findings["stall", "k"].found.active
    assert "code 3" in run.notices("alert_failed")[0].message


def test_an_orphan_is_found_and_a_restart_ends_it(tmp_path, start):
    setup = """
    if not (HERE / "gate.reached").exists():
        subprocess.Popen(["sh", "-c", "sleep 600 & echo $$ > shell.reached; wait"], cwd=HERE)
    wait_at("gate")
    """
    run = start(grid_spec(tmp_path, 1, setup), "--workers", 1)
    shell = psutil.Process(reached(tmp_path, "shell"))
    (sleeper,) = shell.children()
    run.until(lambda state: any(each.pid == sleeper.pid for each in state.processes.alive.values()))
    shell.kill()
    state = run.until(lambda state: state.findings)
    assert state.findings["orphan", "Processes"].found.evidence["pid"] == sleeper.pid
    run.ctl("restart-workers", "--now")
    run.until(lambda state: not state.findings["orphan", "Processes"].found.active)
    assert not is_running(sleeper)


def test_a_finding_that_returns_after_a_resume_is_alerted_again(tmp_path, start, drivers):
    drivers("gpu 0", "fault nvidia error=version_mismatch")
    run = start(
        grid_spec(tmp_path, 1, "wait_at('gate')"), "--on-alert", ALERT, "--alert-on", "notes"
    )
    first_alert_s = (
        run.until(lambda state: state.findings).findings["sensor", "NVIDIA"].first_alert_s
    )
    run.ctl("stop")
    gpumon("resume", run.path, "--detach")
    state = run.until(lambda state: state.findings["sensor", "NVIDIA"].found.active)
    assert state.findings["sensor", "NVIDIA"].first_alert_s == first_alert_s
    run.ctl("stop")
    assert lines("alerts") == ["sensor"] * 2


def test_a_memory_csv_gets_the_same_verdicts():
    rows = [
        f"{t},{(300 + t) * MIB},{200 * MIB},{(100 + t) * MIB if t < 400 else ''}"
        for t in range(900)
    ]
    Path("memory.csv").write_text("\n".join(["time_s,main,flat,[red]worker", *rows]) + "\n")
    report = json.loads(gpumon("report", "memory.csv", "--json", "--max-total", "2G").stdout)
    assert report["run"]["state"] == "finished" and report["run"]["duration_s"] == 899
    assert [(each["kind"], each["series"], each["active"]) for each in report["findings"]] == [
        ("leak", "main", True),
        ("leak", "[red]worker", False),
    ]
    main = report["findings"][0]
    assert main["bytes_per_s"] == pytest.approx(MIB, rel=0.02) and main["first_alert_s"] < 135
    assert main["limit_in_s"] == pytest.approx(849, rel=0.05)
    assert {each["advice"] for each in report["findings"]} == {
        "Only restarting the process that holds it frees it."  # a name says nothing of a role
    }
    assert [each["shape"] for each in report["verdicts"]] == ["leak", "steady", "leak"]
    assert "[red]worker grew by 3.52 GiB an hour" in gpumon("report", "memory.csv").stdout
    Path("bare.csv").write_text("time_s,rss\n0,300\n1,538\n")
    assert "name the unit" in gpumon("report", "bare.csv", expect=2).stderr
    assert "absent.csv" in gpumon("report", "absent.csv", expect=2).stderr
