"""Bad input gets one or two lines that name the cause, and exit code 2."""

import os

import pytest
from support import gpumon, grid_spec, write_spec

KERNEL = "import gpumon\n@gpumon.kernel({})\ndef k(config, shape, device):\n    return int\n"


def refusal(*arguments, expect=2, **options):
    done = gpumon(*arguments, expect=expect, **options)
    assert done.stdout == ""
    assert 1 <= len(done.stderr.splitlines()) <= 2
    assert "Traceback" not in done.stderr
    return done.stderr


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("x = 1\ndef broken(:\n", "bad.py:2: SyntaxError"),
        ("def f():\n    return 1 / 0\n\nf()\n", "bad.py:2: ZeroDivisionError: division by zero"),
        ("import json\n\njson.loads('{')\n", "bad.py:3: JSONDecodeError"),
        ("import sys\nsys.exit(4)\n", "bad.py:2: SystemExit: 4"),
        ("\nimport not_a_module\n", "bad.py:2: ModuleNotFoundError"),
        ("import gpumon\n", "bad.py:1: the spec defines no kernel"),
        ("", "bad.py:1: the spec defines no kernel"),
        ("x = 1\0\n", "bad.py:1: "),
        (KERNEL.format("space={'a': []}"), "bad.py:2: ValueError: space['a'] is empty"),
        (KERNEL.format("space={'a': 4}"), "bad.py:2: TypeError: space['a'] must be a list"),
        (KERNEL.format("{'a': [1]}, where=lambda c, s: c['b']"), "bad.py:2: KeyError: 'b'"),
        (KERNEL.format("{'a': [1]}, where=lambda c, s: False"), "rules out every candidate"),
        (KERNEL.format("{'a': [1]}") * 2, "bad.py:6: two kernels are named k"),
        (KERNEL.format("{'a': [__import__('os').getpid()]}"), "differs from one worker"),
    ],
)
def test_a_bad_spec_gets_its_file_and_line(tmp_path, source, message):
    (tmp_path / "bad.py").write_text(source)
    done = gpumon("tune", "bad.py", "--max-tasks", 1, expect=2)
    assert message in done.stderr.splitlines()[-1]
    assert "Traceback" not in done.stderr


def test_a_spec_that_is_not_utf8_names_the_line(tmp_path):
    (tmp_path / "bad.py").write_bytes("x = 1\n\n\n# café\n".encode("cp1252"))
    assert "bad.py:4: SyntaxError: this line is not UTF-8" in refusal("tune", "bad.py")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_spec_saved_on_windows_reads_the_same(tmp_path, tune, encoding):
    text = KERNEL.format("space={'name': ['é']}").replace("\n", "\r\n")
    (tmp_path / "spec.py").write_bytes(text.encode(encoding))
    assert tune("spec.py").outcomes("name")["é"].status == "ok"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("tune missing.py", "missing.py: No such file"),
        ("tune matmull", "The built-ins are cpu_suite, matmul"),
        ("tune .", "is not a file"),
        ("tune huge.py", "over the limit of 4 MiB"),
        ("tune spec.py --max-rss lots", "'--max-rss': 'lots' is not a size"),
        ("tune spec.py --max-rss 512", "Give a unit"),
        ("tune spec.py --max-rss 2M", "a fresh worker already takes"),
        ("tune spec.py --max-tasks 0", "'--max-tasks': '0' is not a count"),
        ("tune spec.py --workers 0", "'--workers'"),
        ("tune spec.py --timeout soon", "'soon' is not a duration"),
        ("tune spec.py --interval 0", "'--interval'"),
        ("tune spec.py --device tpu", "'tpu' is not a device"),
        ("tune spec.py --device cuda:0,0", "names a GPU twice"),
        ("tune spec.py --target sm90", "'sm90' is not a target"),
        ("tune spec.py --target cuda:12", "Unknown target cuda:12"),
        ("tune spec.py --python /nowhere/python", "neither a Python"),
        ("tune spec.py --python /bin/true", "not a working Python"),
        ("tune spec.py --out spec.py/run", "Cannot create the run folder"),
        ("tune spec.py --device cuda", "--device cuda needs a GPU"),
        ("tune matmul", "--device interpreter"),
        ("report nothing", "no run folder or run id 'nothing'"),
        ("report .", "has no meta.json"),
        ("open nothing", "no run folder or run id"),
        ("ctl nothing pause", "no run folder or run id"),
        ("frobnicate", "No such command"),
    ],
)
def test_bad_arguments_are_named(tmp_path, no_gpu, arguments, message):
    grid_spec(tmp_path, 1)
    with (tmp_path / "huge.py").open("wb") as file:
        file.truncate(5 << 20)
    assert message in refusal(*arguments.split())


def test_a_failed_export_leaves_nothing_behind(tmp_path, tune):
    run = tune(grid_spec(tmp_path, 1))
    before = set(tmp_path.rglob("*")), run.folder.journal.read_bytes()
    assert ".csv, .jsonl" in refusal("export", run.path, "-o", "out.xls")
    assert "Cannot write" in refusal("export", run.path, "-o", "no/such/out.csv")
    assert "own journal" in refusal("export", run.path, "-o", run.folder.journal)
    assert (set(tmp_path.rglob("*")), run.folder.journal.read_bytes()) == before


def test_workers_that_cannot_start_end_the_run_after_a_few_tries(tmp_path, tune):
    body = "note('starts', 1); print('no licence', file=sys.stderr); os.abort()"
    run = tune(spec := write_spec(tmp_path, body), "--workers", 1, expect=1)
    place = f"{spec}:{len(spec.read_text().splitlines())}"
    assert run.stderr == f"gpumon: Workers cannot start: {place}: killed by SIGABRT: no licence\n"
    assert len((tmp_path / "starts").read_text().split()) == 3
    assert run.state.state == "failed"


@pytest.mark.parametrize("search", ["random", "model"])
def test_a_budget_also_ends_a_fruitless_search_for_candidates(tmp_path, search):
    (tmp_path / "s.py").write_text(KERNEL.format("{'a': range(10**12)}, where=lambda c, s: False"))
    refusal = gpumon("tune", "s.py", "--budget", "1s", "--search", search, expect=2).stderr
    assert "rules out every candidate tried within the budget" in refusal


def test_a_sweep_in_which_nothing_works_exits_with_1(tmp_path, tune):
    run = tune(grid_spec(tmp_path, 2, "return 5"), expect=1)
    assert "No candidate worked" in run.stderr
    assert "must return a gpumon.Case or a function" in run.stdout
    assert run.state.state == "finished"


def window_refusal(**variables):
    hidden = ("DISPLAY", "WAYLAND_DISPLAY", "QT_QPA_PLATFORM")
    environment = {name: value for name, value in os.environ.items() if name not in hidden}
    message = refusal(expect=1, env={**environment, **variables})
    assert "gpumon tune" in message
    assert "plugin" not in message
    return message


def test_with_no_display_the_app_names_the_command_that_needs_none():
    assert "There is no display" in window_refusal()
    assert "Qt cannot use QT_QPA_PLATFORM=nonsense" in window_refusal(QT_QPA_PLATFORM="nonsense")


@pytest.mark.parametrize(
    ("library", "names"),
    [
        ("libxcb-cursor.so.0", ("libxcb-cursor", "xcb-util-cursor")),
        ("libEGL.so.1", ("libegl1", "libglvnd-egl", "libEGL.so.1")),
    ],
)
def test_a_missing_qt_library_names_its_package(tmp_path, library, names):
    (tmp_path / library).touch()  # found first, and cannot be loaded
    message = window_refusal(DISPLAY=str(tmp_path / "no-server:0"), LD_LIBRARY_PATH=str(tmp_path))
    assert any(name in message for name in names)
