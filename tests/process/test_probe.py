"""The probe enters any job, reports without waiting, and does the job no harm."""

import subprocess
import sys
from pathlib import Path

import pytest
from probe_support import every_python, probe_fixture  # noqa: F401
from support import wait_for

CANDIDATES = """
    from _gpumon_probe.candidate import RunningCandidate as Candidate, label

    def begin(number):
        return Candidate(label("triton", None, "k", {}, {"n": number, "pad": "x" * 300}, "cpu"))
"""


@every_python
def test_the_job_and_each_kind_of_child_say_hello(probe, python):
    out = probe.run(
        """
        import subprocess
        from _gpumon_probe import channel
        subprocess.run([sys.executable, "-c", "pass"], check=True)
        if os.fork() == 0:
            channel.send("task", busy=True)
            os._exit(0)
        os.wait()
        print("%d.%d.%d" % sys.version_info[:3], "gpumon" in sys.modules)
        """,
        python=python,
        PYTHONWARNINGS="error",
    )
    version, has_gpumon = out.split()
    assert [hello["python"] for hello in probe.of("hello")] == [version] * 3
    assert len({hello["from"] for hello in probe.of("hello")}) == 3
    assert (has_gpumon, probe.errors) == ("False", "")


def test_little_is_imported_at_start_up_and_nothing_when_switched_off(probe):
    def imported(**variables):
        return set(probe.run(Path("-c"), "import sys; print(*sys.modules)", **variables).split())

    plain = imported(GPUMON_PROBE="")
    assert not probe.messages and "_gpumon_probe" not in plain
    added = {name for name in imported() - plain if not name.startswith("_gpumon_probe")}
    assert added <= {"__future__", "_socket", "atexit"}


@pytest.mark.parametrize("switch", [{}, {"GPUMON_PROBE": ""}], ids=["on", "off"])
def test_the_hidden_sitecustomize_still_runs(probe, tmp_path, monkeypatch, switch):
    (tmp_path / "theirs").mkdir()
    (tmp_path / "theirs/sitecustomize.py").write_text("print('theirs')\nMARK = 7\n")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "theirs"))
    script = "import sitecustomize; print(sitecustomize.MARK, Path(sys.path[1]).name)"
    assert probe.run(script, **switch).split() == ["theirs", "7", "site"]


def test_a_python_that_is_too_old_is_left_alone(probe):
    pythons = [*Path.home().glob(".pyenv/versions/2.7.*"), *Path.home().glob(".pyenv/*/3.8.*")]
    if not pythons:
        pytest.skip("no Python older than 3.9")
    for folder in pythons:
        assert probe.run(Path("-c"), "print(1)", python=folder / "bin/python") == "1\n"
        assert (probe.messages, probe.errors) == ([], "")


def test_a_probe_outlasts_the_cleaning_of_gpumon_s_files(probe):
    script = f"""{CANDIDATES}
    from _gpumon_probe import replay
    begin(1).timed(1.0, 1.0)
    print(replay.answer("key"))
    wait_at("restored")
    print(replay.answer("key"))
    """
    away = Path(probe.path).rename(f"{probe.path}.away")
    job = probe.start(script)
    probe.until(lambda: probe.reached("restored"))
    away.rename(probe.path)
    (probe.folder / "replay.jsonl").write_text('{"key": "key", "result": "number 0x1p1"}')
    probe.release("restored")
    assert probe.finish(job) == "None\n2.0\n"
    assert [each["status"] for each in probe.candidates()] == ["ok"]


def test_the_job_goes_on_when_gpumon_is_absent_or_dies(probe):
    script = f"""{CANDIDATES}
    import signal
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    wait_at("gate")
    for number in range(10):
        begin(number).timed(1.0, 1.0)
    print("done")
    """
    job = probe.start(script)
    probe.until(lambda: probe.of("hello"))
    probe.die()
    probe.release("gate")
    assert probe.finish(job) == "done\n"
    assert probe.run(script, GPUMON_PROBE=str(probe.folder / "absent")) == "done\n"
    assert probe.errors == ""


@pytest.mark.parametrize("resumes", [True, False], ids=["resumes", "exits"])
def test_a_stalled_gpumon_delays_nothing_and_learns_how_much_it_missed(probe, resumes):
    job = probe.start(f"""{CANDIDATES}
    for number in range(10000):
        begin(number).timed(1.0, 1.0)
    wait_at("gate")
    begin(10000).timed(1.0, 1.0)
    """)
    wait_for(lambda: probe.reached("gate"))
    while resumes and probe.read(0):
        pass
    probe.release("gate")
    job.wait(60)
    probe.finish(job)
    dropped = sum(each["count"] for each in probe.of("dropped"))
    assert dropped > 0 and dropped + 2 * len(probe.candidates()) == 2 * 10001
    assert all(each.get("status") == "ok" for each in probe.candidates())


def test_a_death_while_gpumon_is_stalled_is_blamed_on_no_other_candidate(probe):
    job = probe.start(f"""{CANDIDATES}
    for number in range(5000):
        begin(number).timed(1.0, 1.0)
    begin(-1)
    os._exit(9)
    """)
    job.wait(60)
    probe.finish(job, expect=9)
    assert {each["config"]["n"] for each in probe.candidates() if "status" not in each} <= {-1}


def test_a_descriptor_that_the_job_closed_and_reused_is_neither_written_nor_closed(probe):
    probe.run(f"""{CANDIDATES}
    os.closerange(3, 100)
    files = [open(f"file{{n}}", "w") for n in range(5)]
    if os.fork() == 0:
        os._exit(sum(os.write(file.fileno(), b"child ") for file in files))
    os.wait()
    begin(0).timed(1.0, 1.0)
    for file in files:
        file.write("parent")
        file.close()
    """)
    assert {path.read_text() for path in probe.folder.glob("file?")} == {"child parent"}
    assert [each["status"] for each in probe.candidates()] == ["ok"]


def test_only_the_process_that_started_a_candidate_ends_it(probe):
    probe.run(f"""{CANDIDATES}
    candidate = begin(0)
    is_parent = os.fork() and os.wait()
    candidate.timed(1.0, 1.0)
    """)
    assert [each["from"] for each in probe.of("end")] == [probe.of("start")[0]["from"]]


def test_a_job_with_no_stdout_does_not_print_into_the_socket(probe):
    script = "import os, sys\ntry: os.write(1, b'text\\n')\nexcept OSError: sys.exit(5)"
    command = ["sh", "-c", 'exec "$0" -c "$1" >&-', sys.executable, script]
    assert subprocess.run(command, env=probe.environment()).returncode == 5
    probe.until(lambda: probe.of("hello"))


def test_threads_and_awkward_values_still_make_whole_lines_of_json(probe):
    probe.run(f"""{CANDIDATES}
    import threading
    from _gpumon_probe.values import flat

    def report():
        for number in range(50):
            begin(number).failed(ValueError("\\udc80" + "é" * 9000), float("inf"))

    threads = [threading.Thread(target=report) for _ in range(2)]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    odd = flat(dict(nan=float("nan"), big=1 << 70, pair=(1, 2), kind=int))
    Candidate(label("triton", None, "k", odd, {{}}, "cpu")).failed("no", None)
    """)
    *long, odd = probe.candidates()
    assert odd["shape"] == {"nan": "nan", "big": str(1 << 70), "pair": "(1, 2)", "kind": "int"}
    assert long and all(len(each["error"]) <= 4000 and each["error"].encode() for each in long)


@pytest.mark.parametrize(
    ("files", "module", "problem"),
    [
        ({"triton/__init__.py": "__version__ = '9.0'"}, "triton", "_bench is missing"),
        ({"tinygrad/__init__.py": ""}, "tinygrad", "codegen.opt.search is missing"),
        (
            {
                "tinygrad/__init__.py": "",
                "tinygrad/codegen/opt/search.py": "def beam_search(lin, rawbufs, amt): pass",
            },
            "tinygrad.codegen.opt.search",
            "beam_search takes other arguments",
        ),
        (
            {"torch/__init__.py": "__version__ = '9.0'", "torch/_inductor/select_algorithm.py": ""},
            "torch._inductor.select_algorithm",
            "lookup is missing",
        ),
    ],
)
def test_an_unknown_version_is_left_unhooked_and_says_so(probe, files, module, problem):
    for name, text in files.items():
        (probe.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (probe.folder / name).write_text(text)
    loader = probe.run(f"import {module}; print(type({module}.__spec__.loader).__name__)")
    assert list(probe.misfits().values()) == [problem]
    assert (loader, probe.errors) == ("SourceFileLoader\n", "")
