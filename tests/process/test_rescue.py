"""Unmodified scripts on the real tuners: capped, restarted and replayed."""

import json
import shutil
import sys
from pathlib import Path

import pytest
from support import MIB, Run, gpumon

JOBS = Path(__file__).parent.parent / "jobs"


def wrap(script, *options, expect=0):
    done = gpumon("run", "--out", "run", *options, "--", sys.executable, script, expect=expect)
    return Run("run"), done.stdout


def triton_job(instead_of_aborting):
    Path("job.py").write_text(
        (JOBS / "triton_aborts.py").read_text().replace("os.abort()", instead_of_aborting)
    )
    return "job.py"


def statuses(run):
    return {block: outcome.status for block, outcome in run.outcomes("BLOCK").items()}


def expected(status):
    return {16: "ok", 32: status, 64: "ok", 128: "ok", 256: status, 512: "ok"}


def test_two_configs_abort_triton_and_it_still_ends_with_the_right_winner():
    run, printed = wrap(JOBS / "triton_aborts.py", "--restarts", 2)
    assert "winner BLOCK=128, result correct" in printed
    assert statuses(run) == expected("crashed")
    assert run.outcomes("BLOCK")[32].signal == "SIGABRT"
    report = run.report()
    assert [each["config"]["BLOCK"] for each in report["best"]] == [128]
    assert (report["run"]["state"], len(run.notices("restart_job"))) == ("finished", 2)


def test_with_no_restarts_the_crash_is_named_and_passed_on():
    run, _ = wrap(JOBS / "triton_aborts.py", expect=-6)
    assert statuses(run) == {16: "ok", 32: "crashed"}


def test_a_config_that_hangs_is_timed_out_and_skipped():
    hang = "arguments['BLOCK'] == 32 and __import__('signal').pause(); os._exit(1)"
    run, printed = wrap(triton_job(hang), "--restarts", 2, "--timeout", 3)
    assert statuses(run) == expected("crashed") | {32: "timeout"} and "BLOCK=128" in printed


def test_a_parent_that_leaks_is_restarted_at_max_total_and_repeats_nothing():
    source = (JOBS / "triton_aborts.py").read_text()
    leak = "globals()[str(arguments['BLOCK'])] = b'x' * (120 << 20); __import__('time').sleep(0.2)"
    Path("job.py").write_text(
        source.replace("None, 64", "5.0, 64")
        .replace("256: None", "256: 6.0")
        .replace(
            '    launched.append(arguments["BLOCK"])\n',
            f'    launched.append(arguments["BLOCK"])\n    {leak}\n',
        )
    )
    run, printed = wrap("job.py", "--restarts", 5, "--max-total", "950M")
    assert statuses(run) == expected("ok") and "BLOCK=128" in printed
    assert run.notices("restart_job")[0].freed_bytes > 700 * MIB


@pytest.mark.skipif(not shutil.which("clang"), reason="tinygrad needs clang on the CPU")
def test_tinygrad_s_workers_are_recycled_with_right_results():
    run, printed = wrap(JOBS / "tinygrad_beam.py", "--max-rss", "20M")
    report = run.report()
    assert "result correct" in printed and report["trials"]["ok"] >= 5 and report["best"]
    assert len(run.notices("restart")) >= 2
    assert sum(each["role"] == "worker" for each in report["processes"]) > 2


def test_caps_hold_from_a_job_s_first_instant():
    caps = ["--max-rss", "100M", "--max-tasks", 3]
    orders = json.loads(gpumon("run", *caps, "--", "sh", "-c", 'cat "$GPUMON_CONTROL"').stdout)
    assert (orders["max_rss_bytes"], orders["max_tasks"]) == (100 * MIB, 3)


def test_a_pool_s_leaking_workers_are_held_to_their_cap():
    Path("job.py").write_text(
        "import multiprocessing, resource\nkept = []\n"
        "def task(n):\n    kept.append(b'x' * (20 << 20))\n"
        "    return n, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10\n"
        "if __name__ == '__main__':\n    with multiprocessing.Pool(2) as pool:\n"
        "        results = list(pool.imap(task, range(60)))\n"
        "    print([n for n, _ in results] == [*range(60)], max(held for _, held in results))\n"
    )
    run, printed = wrap("job.py", "--max-rss", "100M")
    assert printed.split()[0] == "True" and int(printed.split()[1]) <= 125
    assert {notice.reason for notice in run.notices("restart")} == {"over the 100 MiB cap"}


@pytest.mark.skipif(not shutil.which("g++"), reason="Inductor needs g++ on the CPU")
def test_inductor_s_choices_are_recorded_once():
    run, printed = wrap(JOBS / "inductor_autotune.py")
    report = run.report()
    assert "result correct" in printed and report["trials"] == {"total": 2, "ok": 2}
    assert report["best"][0]["time_ms"] > 0
    assert "compiler" in {each["role"] for each in report["processes"]}
