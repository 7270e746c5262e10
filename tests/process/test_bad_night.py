"""What can happen to a run that nobody is watching: to its folders, its machine and its disk."""

import contextlib
import json
import os
import resource
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import venv
from pathlib import Path

import psutil
import pytest
from support import GPUMON, Run, gpumon, grid_spec, reached, wait_for, write_spec

from gpumon.protocol.events import Notice, Stalled, Trial
from gpumon.runlog.home import find_run, make_scratch
from gpumon.sources.connection import connect
from gpumon.sources.opening import open_source

GATED = "if i == 1: wait_at('gate')"


@contextlib.contextmanager
def watching(*arguments, **options):
    """The command in the foreground, as a user has it."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([*GPUMON, *map(str, arguments)], **pipes, **options) as command:
        try:
            yield command
        finally:
            command.kill()


def ended(command, expect=0):
    stdout, stderr = command.communicate(timeout=120)
    assert command.returncode == expect, stdout + stderr
    return stdout + stderr


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def quick_spec(folder, count=2):
    folder.mkdir(exist_ok=True)
    return grid_spec(folder, count)


@pytest.fixture
def sleeper():
    with subprocess.Popen(["sleep", "600"]) as process:
        yield process
        process.kill()


@pytest.fixture
def temp(monkeypatch):
    with tempfile.TemporaryDirectory() as folder:  # pytest's own is too long for a socket
        monkeypatch.setenv("TMPDIR", folder)
        yield Path(folder)


def test_a_sweep_in_a_bare_python_outlives_a_temp_folder_that_keeps_being_emptied(
    tmp_path, temp, start
):
    venv.create(tmp_path / "bare", symlinks=True)
    setup = f"""
    import tempfile
    if i == 2 and not (HERE / "again").exists():
        source = Path(tempfile.mkdtemp())
        (HERE / "again").touch()
        wait_at("compile")
        (source / "kernel.c").touch()
    os.system("rm -rf {temp}/*")
    if i == 4: wait_at("gate")
    """
    spec = grid_spec(tmp_path, 6, setup)
    run = start(spec, "--python", tmp_path / "bare", "--workers", 1, "--max-tasks", 1)
    reached(tmp_path, "compile")
    subprocess.run(f"rm -rf {temp}/*", shell=True, check=False)
    (tmp_path / "compile").touch()
    reached(tmp_path, "gate")
    wait_for(lambda: connect(run.folder, 10)).close()
    (scratch,) = temp.iterdir()
    assert scratch.stat().st_mode & 0o777 == 0o700
    run.ctl("set", "--max-tasks", 2)
    (tmp_path / "gate").touch()
    assert run.finish().state == "finished"
    run.assert_each_once(6)
    wait_for(lambda: not any(temp.iterdir()))


def test_a_link_that_takes_the_scratch_folder_s_name_is_not_used(tmp_path, temp, sleeper):
    gpumon("attach", sleeper.pid, "--out", "run", "--detach")
    run, (scratch,) = Run("run"), temp.iterdir()
    (tmp_path / "elsewhere").mkdir(mode=0o700)
    run.backend.suspend()
    shutil.rmtree(scratch)
    scratch.symlink_to(tmp_path / "elsewhere")
    psutil.Process(run.folder.status().pid).resume()
    run.ctl("detach")
    assert not any((tmp_path / "elsewhere").iterdir())


@pytest.mark.parametrize("moved", ["week/run", "week"])
def test_a_sweep_that_is_moved_finishes_there_and_leaves_its_old_name_alone(tmp_path, moved):
    # Its values are large, so that its journal is sealed at the end.
    space = "{'i': range(6), 'text': ['x' * 60_000]}"
    body = f"@gpumon.kernel(space={space})\ndef k(config, shape, device):\n"
    spec = write_spec(tmp_path, f"{body}    if config['i'] == 1: wait_at('gate')\n    return work")
    old, new = tmp_path / "week/run", tmp_path / "week/run".replace(moved, "monday")
    with watching("tune", spec, "--workers", 1, "--out", old) as command:
        reached(tmp_path, "gate")
        first_id = Run(old).folder.meta.id
        (tmp_path / moved).rename(tmp_path / "monday")
        gpumon("tune", quick_spec(tmp_path / "other"), "--out", old)
        other = contents(old)
        wait_for(lambda: Run(new).notices("moved"))
        gpumon("ctl", first_id, "set", "--max-tasks", 3)
        (tmp_path / "gate").touch()
        said = ended(command)
    assert "6 / 6" in said and f"is now {new}" in said
    Run(new).assert_each_once(6)
    assert Run(new).folder.status().state == "finished"
    assert (new / "overview.bin").exists() and not (new / "heartbeat").exists()
    listed = {each["id"]: each["path"] for each in json.loads(gpumon("list", "--json").stdout)}
    assert listed[first_id] == str(new)
    gpumon("delete", first_id, "--yes")
    assert not new.exists() and contents(old) == other


def test_a_sweep_outlives_the_move_of_its_project_with_its_spec_and_python(tmp_path):
    project = tmp_path / "project"
    venv.create(project / ".venv", symlinks=True)
    (next(project.glob(".venv/lib/*/site-packages")) / "library.py").touch()
    (project / "helper.py").touch()
    setup = f"""
    globals()["HERE"] = Path("{tmp_path}")
    {GATED}
    import helper, library
    open("helper.py").close()
    """
    words = ("tune", grid_spec(project, 4, setup), "--python", ".venv", "--out", "run")
    with watching(*words, "--workers", 1, "--max-tasks", 1, cwd=project) as command:
        reached(tmp_path, "gate")
        project.rename(tmp_path / "monday")
        (tmp_path / "gate").touch()
        assert "4 / 4" in ended(command)
    Run("monday/run").assert_each_once(4)


def test_a_job_still_finds_its_winners_when_its_run_is_moved(tmp_path):
    gpumon("tune", quick_spec(tmp_path), "--out", "tuned")
    job = """
    until [ -e run/status.json ]; do sleep 0.05; done
    mv run monday
    for _ in $(seq 600); do cmp -s "$GPUMON_WINNERS" monday/winners.json && exit; sleep 0.1; done
    exit 1
    """
    gpumon("run", "--winners", "tuned", "--out", "run", "--", "sh", "-c", job)


def test_an_id_never_leads_to_the_run_that_took_its_folder_s_name(tmp_path):
    spec = quick_spec(tmp_path)
    gpumon("tune", spec, "--out", "run")
    first_id = Run("run").folder.meta.id
    Path("run").rename("monday")
    gpumon("tune", spec, "--out", "run")
    other = contents(tmp_path / "run")
    link = tmp_path / "home" / "runs" / first_id
    for words in (["delete", first_id, "--yes"], ["delete", link, "--yes"], ["report", first_id]):
        assert "holds another run" in gpumon(*words, expect=2).stderr
    queued = ("slurm-task", "run", "--index", 0, "--id", first_id)
    assert "holds another run" in gpumon(*queued, expect=2).stderr
    assert contents(tmp_path / "run") == other
    gpumon("resume", "monday")
    assert find_run(first_id).path == tmp_path / "monday"


def test_a_killed_sweep_is_not_finished_by_the_run_that_took_its_name(tmp_path):
    with watching("tune", grid_spec(tmp_path, 3, GATED), "--workers", 1, "--out", "run") as command:
        reached(tmp_path, "gate")
        Path("run").rename("monday")
        gpumon("tune", quick_spec(tmp_path / "other", 20), "--out", "run")
        Run("monday").backend.kill()
        said = ended(command, expect=1)
    assert "1 / 3" in said and f"gpumon resume {tmp_path / 'monday'}" in said


def test_a_viewer_of_shards_follows_their_parent_when_it_is_moved(tmp_path):
    spec = grid_spec(tmp_path, 4, "wait_at('gate')")
    for shard in ("0/2", "1/2"):
        gpumon("tune", spec, "--workers", 1, "--shard", shard, "--out", "run", "--detach")
    source = open_source("run")
    assert source.snapshot().is_live
    Path("run").rename("monday")
    gpumon("tune", quick_spec(tmp_path / "other"), "--shard", "0/2", "--out", "run")
    wait_for(lambda: Run("monday/shard-0").notices("moved"))
    (tmp_path / "gate").touch()
    *_, state = (batch.state for batch in source.batches())
    assert (state.state, state.done) == ("finished", 4)
    assert [part.place for part in state.parts] == [f"{tmp_path}/monday/shard-{n}" for n in (0, 1)]
    assert source.origin.place == str(find_run(source.origin.id).path) == f"{tmp_path}/monday"


@pytest.mark.parametrize("what", ["run", "run/*"])
def test_a_sweep_whose_folder_is_deleted_ends_and_says_so(tmp_path, what):
    with watching("tune", grid_spec(tmp_path, 3, GATED), "--workers", 1, "--out", "run") as command:
        reached(tmp_path, "gate")
        backend = Run("run").backend
        backend.suspend()
        subprocess.run(f"rm -r {what}", shell=True, check=True)
        gpumon("tune", quick_spec(tmp_path / "other"), "--out", "run")
        other = contents(tmp_path / "run")
        backend.resume()
        said = ended(command, expect=1)
    assert "was deleted" in said and "1 / 3" in said
    assert contents(tmp_path / "run") == other


@pytest.fixture
def pids():
    """A real cgroup: ``enter`` it before exec, and ``leave`` it only so many more tasks."""
    roots = (Path("/sys/fs/cgroup/pids"), Path("/sys/fs/cgroup"))
    group = next(filter(Path.is_dir, roots), roots[0]) / f"gpumon-{os.getpid()}"
    try:
        group.mkdir()
        (group / "pids.max").open("r+").close()
    except OSError:
        with contextlib.suppress(OSError):
            group.rmdir()
        pytest.skip("this user cannot make a pids cgroup")

    class Pids:
        def enter():
            (group / "cgroup.procs").write_text("0")

        def leave(room):
            counts = (time.sleep(0.01) or (group / "pids.current").read_text() for _ in range(30))
            used = min(map(int, counts))  # without the backend's passing threads
            (group / "pids.max").write_text("max" if room is None else str(max(0, used + room)))

        def refusals():
            return int((group / "pids.events").read_text().split()[1])

    yield Pids
    Pids.leave(None)
    wait_for(lambda: not (group / "cgroup.procs").read_text())
    group.rmdir()


@pytest.mark.parametrize(
    ("room", "needs"),
    [
        (-99, "pass"),
        (0, "import threading; threading.Thread(target=work).start()"),
        (1, "subprocess.run(['sh', '-c', '/bin/true; :'], capture_output=True, check=True)"),
    ],
    ids=["a worker", "a thread", "a compiler that says nothing"],
)
def test_a_sweep_waits_while_processes_have_run_out_and_blames_nobody(tmp_path, pids, room, needs):
    spec = grid_spec(tmp_path, 4, f"{GATED}\n{needs}")
    tasks = 2 if room < 0 else "none"
    words = ("tune", spec, "--workers", 1, "--out", "run")
    with watching(*words, preexec_fn=pids.enter) as command:
        reached(tmp_path, "gate")
        run = Run("run")
        pids.leave(room)
        run.ctl("set", "--max-tasks", tasks)
        (tmp_path / "gate").touch()
        wait_for(lambda: run.notices("shortage") and pids.refusals() > 5)
        pids.leave(None)
        assert "ulimit -u" in ended(command)
    run.assert_each_once(4)
    assert not run.notices("start_failed", "crash", "sensor")


def test_a_backend_that_begins_with_no_room_for_a_thread_waits(tmp_path, pids, tune):
    run = tune(quick_spec(tmp_path))
    run.folder.journal.write_bytes(b"")
    lock = run.folder.lock()
    pids.leave(1)
    command = [sys.executable, "-m", "gpumon.backend", "run", f"--lock={lock}"]
    with subprocess.Popen(command, pass_fds=[lock], preexec_fn=pids.enter) as backend:
        os.close(lock)
        wait_for(lambda: run.notices("shortage"))
        pids.leave(None)
        assert backend.wait(60) == 0
    run.assert_each_once(2)


def test_a_job_s_sampler_and_alert_wait_for_room(tmp_path, pids, drivers, sleeper):
    drivers("gpu 0 name=H100 total=8G")
    words = ("attach", sleeper.pid, "--out", "run", "--interval", 0.1, "--detach")
    gpumon(*words, "--on-alert", "touch alerted", "--alert-on", "notes", preexec_fn=pids.enter)
    run = Run("run")
    run.until(lambda state: state.gpus.cards)
    pids.leave(-99)
    (sampler,) = (each for each in run.backend.children() if "nvidia" in each.cmdline())
    sampler.kill()  # which is a finding, and so an alert
    wait_for(lambda: run.notices("shortage") and pids.refusals() > 2)
    assert not Path("alerted").exists()
    pids.leave(None)
    wait_for(Path("alerted").exists)
    run.until(lambda state: not any(each.found.active for each in state.findings.values()))
    assert not run.notices("alert_failed")
    run.ctl("detach")


def test_a_sweep_waits_while_its_backend_has_no_descriptors(tmp_path, start):
    run = start(grid_spec(tmp_path, 4, GATED), "--workers", 1, "--max-tasks", 1)
    reached(tmp_path, "gate")
    backend = run.backend
    limits = backend.rlimit(resource.RLIMIT_NOFILE)
    backend.rlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
    (tmp_path / "gate").touch()
    wait_for(lambda: b'"shortage"' in run.folder.journal.read_bytes())
    backend.rlimit(resource.RLIMIT_NOFILE, limits)
    assert run.finish().state == "finished"
    run.assert_each_once(4)


def test_a_candidate_that_always_claims_a_shortage_is_blamed_in_the_end(tmp_path, tune):
    setup = "if i: note('tries', i); raise OSError(11, os.strerror(11))"
    run = tune(grid_spec(tmp_path, 2, setup), "--workers", 1)
    assert [each.status for each in run.outcomes("i").values()] == ["ok", "failed"]
    assert (tmp_path / "tries").read_text().split() == ["1"] * 3


@pytest.fixture
def small_disk(tmp_path):
    """Call it to leave only so many KiB free."""
    (disk := tmp_path / "disk").mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=8m", "none", disk]
    if subprocess.run(mount, capture_output=True, check=False).returncode:
        pytest.skip("this user cannot mount a file system")
    yield lambda kib: (disk / "filler").write_bytes(bytes((8192 - kib) << 10))
    subprocess.run(["umount", "--lazy", disk], check=True)


@pytest.mark.parametrize(("kib", "code"), [(0, 2), (8, 1), (512, 0)])
def test_a_sweep_says_at_once_that_its_disk_is_all_but_full(tmp_path, small_disk, kib, code):
    small_disk(kib)
    words = ("tune", quick_spec(tmp_path), "--out", "disk/run")
    said = gpumon(*words, expect=code).stderr
    assert ("No space left" if code else "all but full") in said
    (tmp_path / "disk" / "filler").unlink()
    if code:
        gpumon(*(("resume", "disk/run") if "gpumon resume" in said else words))
    Run("disk/run").assert_each_once(2)


def test_a_job_that_fills_its_disk_and_dies_of_it_has_that_ending(tmp_path, small_disk):
    job = "until [ -e gate ]; do sleep 0.05; done; cat /dev/zero > disk/saved; seq 9999; exit 3"
    with watching("run", "--out", "disk/run", "--", "sh", "-c", job) as command:
        wait_for(lambda: Path("disk/run/status.json").exists() and Run("disk/run").state.plan)
        (tmp_path / "gate").touch()
        ended(command, expect=3)
    assert Run("disk/run").report()["run"]["ending"]["exit_code"] == 3


def test_a_full_temp_folder_is_passed_over(tmp_path, temp, small_disk, monkeypatch):
    (link := temp / "disk").symlink_to(tmp_path / "disk")  # a short name
    monkeypatch.setenv("TMPDIR", str(link))
    roomy = make_scratch()
    small_disk(0)
    (other := make_scratch()).rmdir()
    assert (roomy.parent, other.parent) == (link, Path("/tmp"))


def test_a_result_that_cannot_be_written_is_an_error_in_one_line():
    with Path("/dev/full").open("w") as full:
        done = subprocess.run([*GPUMON, "list", "--json"], stdout=full, stderr=subprocess.PIPE)
    said = b"gpumon: Cannot write the output: No space left on device.\n"
    assert (done.returncode, done.stderr) == (1, said)


def test_an_attached_job_is_watched_though_nothing_can_be_written(tmp_path, sleeper):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1500, resource.RLIM_INFINITY))

    with watching("attach", sleeper.pid, "--interval", 0.1, preexec_fn=limit) as command:
        assert any("Cannot write to" in line for line in command.stderr)
        sleeper.kill()
        ended(command)


def stand_still(processes, seconds):
    for process in processes:
        process.send_signal(signal.SIGSTOP)
    time.sleep(seconds)
    for process in reversed(processes):
        process.send_signal(signal.SIGCONT)


def test_time_in_which_everything_stood_still_is_not_charged_to_the_budget(tmp_path, start):
    run = start(grid_spec(tmp_path, 3, "wait_at('gate')"), "--workers", 1, "--budget", "1m")
    stand_still([psutil.Process(reached(tmp_path, "gate")), run.backend], 1)
    run.ctl("stop")
    state, stalls = run.state, run.events(Stalled)
    assert max(each.duration_s for each in stalls) > 0.9
    assert state.clock.worked_s(state.time_s) < state.time_s - 0.9
    # The same stall, a night long.
    events = [json.loads(line) for line in run.folder.journal.read_bytes().splitlines()]
    longest = max(stalls, key=lambda each: each.duration_s)
    for event in events:
        is_it = event["type"] == "stalled" and event["time_s"] == longest.time_s
        event |= {"duration_s": 30_000 + longest.duration_s} if is_it else {}
        event["time_s"] += 30_000 * (event["time_s"] >= longest.time_s)
    run.folder.journal.write_text("".join(f"{json.dumps(event)}\n" for event in events))
    (tmp_path / "gate").touch()
    gpumon("resume", run.path)
    assert len(run.events(Trial)) == 3
    assert "budget" not in [notice.kind for notice in run.events(Notice)]


@pytest.mark.parametrize(
    ("decorator", "named"),
    [
        ("space={'i': [1], 'source': ['a', BIG]}", "the config value 'source'"),
        ("space=[{'i': 1}, {'i': list(range(10**6))}]", "the config value 'i'"),
        ("space={'i': [1]}, shapes=[{'n': BIG}]", "the shape value 'n'"),
        ("space={BIG: [1]}", "the name of a config value"),
    ],
)
def test_a_huge_value_is_refused_by_name(tmp_path, decorator, named):
    body = f"BIG = 'x' * 20_000_000\n@gpumon.kernel({decorator})\ndef k(*_): return work"
    said = gpumon("tune", write_spec(tmp_path, body), "--workers", 1, expect=2).stderr
    assert "the limit is 1 MiB" in said and named in said and len(said) < 1000


def test_many_large_values_and_a_huge_error_are_no_trouble(tmp_path, tune):
    body = """
    @gpumon.kernel(space={'i': range(40), 'source': ['x' * 500_000]})
    def k(config, shape, device):
        if config['i'] == 1:
            raise ValueError('x' * 20_000_000)
        return work
    """
    outcomes = tune(write_spec(tmp_path, body), "--workers", 1).outcomes("i")
    assert [i for i in range(40) if outcomes[i].status != "ok"] == [1]
