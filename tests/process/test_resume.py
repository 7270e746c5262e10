"""Continuing a sweep after its backend is gone."""

import json
import resource

import pytest
from chaos import run_chaos
from support import gpumon, grid_spec, reached

from gpumon.runlog.folder import FORMAT

HELD_AT_3 = "import helper; note('began', i)\nif i == 3: wait_at('gate')"


@pytest.fixture
def held(tmp_path, start):
    """A live run that has finished three of six candidates."""
    (tmp_path / "helper.py").write_text("def unused():\n    from parts import deep")
    (tmp_path / "parts").mkdir()
    (tmp_path / "parts" / "deep.py").touch()
    run = start(grid_spec(tmp_path, 6, HELD_AT_3), "--workers", 1)
    reached(tmp_path, "gate")
    return run


@pytest.fixture
def killed(tmp_path, held):
    held.backend.kill()
    held.finish()
    (tmp_path / "gate").touch()
    return held


@pytest.mark.parametrize("how", ["kill", "terminate"])
def test_resume_repeats_no_finished_candidate(tmp_path, held, how):
    held.ctl("set", "--max-tasks", 50)
    getattr(held.backend, how)()
    assert held.finish().state == "interrupted"
    assert "interrupted" in gpumon("list").stdout
    (tmp_path / "gate").touch()
    assert "Best config" in gpumon("resume", held.folder.meta.id).stdout
    held.assert_each_once(6)
    assert (tmp_path / "began").read_text().split()[:7] == list("0123345")
    assert (held.state.state, held.state.limits.max_tasks) == ("finished", 50)
    times_s = [trial.time_s for trial in held.state.trials.latest]
    assert times_s == sorted(times_s)


def test_a_journal_torn_by_a_power_cut_costs_only_its_last_line(killed):
    with killed.folder.journal.open("ab") as file:
        file.write(b'{"type":"trial","time_s":9' + b"\0" * 300)
    gpumon("resume", killed.path)
    killed.assert_each_once(6)
    assert "skipped 1 damaged line" in gpumon("report", killed.path).stderr


def test_a_resumed_run_of_an_earlier_format_takes_the_current_one(killed):
    meta = killed.path / "meta.json"
    meta.write_text(json.dumps(json.loads(meta.read_text()) | {"format": 2}))
    gpumon("resume", killed.path)
    assert json.loads(meta.read_text())["format"] == FORMAT


def test_two_backends_cannot_write_one_folder(held):
    pid = held.backend.pid
    assert "only one backend" in gpumon("resume", held.path, expect=2).stderr
    assert (held.state.state, held.backend.pid) == ("running", pid)


def test_resuming_a_finished_run_adds_no_trial(tmp_path, tune):
    run = tune(grid_spec(tmp_path, 30, "note('began', i)"), "--trials", 3)
    before = (tmp_path / "began").read_text()
    assert "Best config" in gpumon("resume", run.path).stdout
    assert (tmp_path / "began").read_text() == before
    assert run.state.state == "finished"
    (tmp_path / "spec.py").write_text((tmp_path / "spec.py").read_text() + "# edited")
    gpumon("resume", run.path, expect=2)
    assert run.state.state == "finished"


@pytest.mark.parametrize(
    ("file", "named"),
    [
        ("spec.py", "the spec has changed"),
        ("helper.py", "helper.py has changed"),
        ("parts/deep.py", "parts/deep.py has changed"),
    ],
)
def test_changed_code_is_named_and_mixed_in_only_on_request(tmp_path, killed, file, named):
    with (tmp_path / file).open("a") as source:
        source.write("\nCHANGED = True\n")
    assert named in gpumon("resume", killed.path, expect=2).stderr
    assert (killed.state.state, len(killed.state.trials.latest)) == ("interrupted", 3)
    assert killed.state.status.code == "needs_allow_changes"
    assert named in gpumon("resume", killed.path, "--allow-changes").stderr
    killed.assert_each_once(6)
    assert named in killed.notices("changed")[0].message


def test_a_changed_space_is_never_mixed_in(tmp_path, killed):
    spec = tmp_path / "spec.py"
    spec.write_text(spec.read_text().replace("range(6)", "range(1, 7)"))
    refusal = gpumon("resume", killed.path, "--allow-changes", expect=2).stderr
    assert "the search space has changed" in refusal
    (copy,) = killed.path.glob("spec-*.py")
    spec.write_bytes(copy.read_bytes())
    gpumon("resume", killed.path)
    killed.assert_each_once(6)


def test_a_changed_library_version_is_named(tmp_path, start, monkeypatch):
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "fastlib.py").write_text("__version__ = '1.0'")
    monkeypatch.setenv("PYTHONPATH", "site")
    spec = grid_spec(tmp_path, 1, "wait_at('gate')")
    (tmp_path / "helper.py").write_text("import fastlib")
    spec.write_text("import helper\n" + spec.read_text())
    run = start(spec)
    run.ctl("stop")
    (tmp_path / "site" / "fastlib.py").write_text("__version__ = '1.10'")
    assert "fastlib was 1.0 and is now 1.10" in gpumon("resume", run.path, expect=2).stderr


def test_a_module_edited_during_a_run_is_named_not_mixed_in(tmp_path, held):
    (tmp_path / "helper.py").write_text("__version__ = 'edited'")
    held.ctl("restart-workers", "--now")
    state = held.finish()
    assert (state.state, len(state.trials.latest)) == ("failed", 3)
    assert "helper.py has changed" in state.status.reason


def test_a_full_disk_pauses_the_run_and_loses_no_result(tmp_path, held):
    # The kernel refuses the write as on a full disk, part of a line included, and needs no mount.
    backend, unlimited = held.backend, resource.RLIM_INFINITY
    backend.rlimit(resource.RLIMIT_FSIZE, (held.folder.journal.stat().st_size + 20, unlimited))
    state = held.until(lambda state: state.state == "paused")
    assert "Cannot write to" in state.status.reason
    (tmp_path / "gate").touch()
    held.until(lambda state: len(state.trials.latest) == 4)
    assert "still cannot be written" in held.ctl("continue", expect=2).stderr
    backend.rlimit(resource.RLIMIT_FSIZE, (unlimited, unlimited))
    assert held.finish().state == "finished"
    held.assert_each_once(6)
    assert "damaged" not in gpumon("report", held.path).stderr


def test_the_terminal_says_so_when_the_backend_dies(tmp_path):
    spec = grid_spec(
        tmp_path, 3, "if i == 1: os.kill(os.getppid(), signal.SIGKILL); wait_at('never')"
    )
    done = gpumon("tune", spec, "--workers", 1, expect=1)
    assert "The backend died" in done.stderr
    assert "1 / 3" in done.stdout


def test_a_candidate_that_keeps_taking_the_backend_down_is_given_up(tmp_path, tune):
    setup = """
    if i == 0 and not (HERE / "alone").exists(): wait_at("never")
    if i == 1: os.kill(os.getppid(), signal.SIGKILL); wait_at("never")
    """
    run = tune(grid_spec(tmp_path, 3, setup), "--workers", 2, expect=1)
    gpumon("resume", run.path, expect=1)
    (tmp_path / "alone").touch()
    gpumon("resume", run.path, expect=1)
    gpumon("resume", run.path)
    outcomes = run.outcomes("i")
    assert [outcomes[i].status for i in range(3)] == ["ok", "crashed", "ok"]
    assert "went down 3 times" in outcomes[1].error


def test_a_run_does_not_finish_while_its_last_result_is_unwritten(tmp_path, start):
    run = start(grid_spec(tmp_path, 1, "wait_at('gate'); 1 / 0"))
    backend, unlimited = run.backend, resource.RLIM_INFINITY
    reached(tmp_path, "gate")
    backend.rlimit(resource.RLIMIT_FSIZE, (run.folder.journal.stat().st_size, unlimited))
    (tmp_path / "gate").touch()
    run.until(lambda state: state.trials.latest)
    run.ctl("pause")
    run.ctl("pause")
    backend.rlimit(resource.RLIMIT_FSIZE, (unlimited, unlimited))
    assert (run.finish().state, len(run.state.trials.latest)) == ("finished", 1)


def test_random_kills_lose_nothing_and_double_nothing(tmp_path):
    after = run_chaos(tmp_path, candidates=120, worker_kills=12, backend_kills=3, seed=1)
    assert (after.state, after.worker_kills, after.backend_kills) == ("finished", 12, 3)
    assert (after.lost, after.doubled, after.orphans) == (0, 0, 0)
    assert after.started_again_after_finishing == 0
