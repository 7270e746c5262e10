"""Results of old and new code never share a run, and timings never share the CPU."""

import json
import subprocess
import sysconfig
import zipfile

import pytest
from support import gpumon, grid_spec, reached, write_spec

from gpumon.protocol.events import Planned, decode_event, encode

SET_UP = """
import fast.kernel, importlib, runpy
importlib.import_module("la" + "zy")
importlib.import_module("extension")
runpy.run_path(str(HERE / "tools" / "script.py"))
ctypes.CDLL(str(HERE / "tools" / "libkernel.so"))
(HERE / "tools" / "kernel.cu").read_text()
(HERE / "tools" / "kernel.jinja").read_text()
sys.path.append(str(HERE / "tools" / "packed.zip")); import packed
(HERE / "lib" / "generated.py").write_text(f"I = {i}")
runpy.run_path(str(HERE / "lib" / "generated.py"))
os.environ.get("OWN_MODE")
if i == 2: wait_at("gate")
"""
READS_VARIABLES = """
import os
os.environ["OWN_TILE"], os.getenv("OWN_TOKEN"), os.getenv("OWN_DATA"), os.getenv("SLURM_JOB_ID")
"""
EXTENSION = """
#include <Python.h>
static PyModuleDef module = {PyModuleDef_HEAD_INIT, "extension"};
PyMODINIT_FUNC PyInit_extension(void) { return PyModuleDef_Init(&module); }
"""
LOADED = ["lib/fast/kernel.py", "lib/lazy.py", "lib/extension.so", "tools/script.py"]
LOADED += ["tools/libkernel.so", "tools/kernel.cu", "tools/kernel.jinja", "tools/packed.zip"]


def append(path):
    content = path.read_bytes()
    path.unlink()  # a live process may have it mapped
    path.write_bytes(content + b"\n# edited\n")


def stopped_at_the_gate(run, folder):
    reached(folder, "gate")
    run.ctl("stop")
    run.finish()
    (folder / "gate").touch()
    return run


def test_resume_names_each_changed_file_and_variable(tmp_path, start, monkeypatch):
    for name in LOADED:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    with zipfile.ZipFile(tmp_path / "tools/packed.zip", "w") as packed:
        packed.writestr("packed.py", "")
    build = ["cc", "-shared", "-fPIC", "-I", sysconfig.get_path("include"), "-xc", "-", "-o"]
    for name in (each for each in LOADED if each.endswith(".so")):
        subprocess.run([*build, tmp_path / name], input=EXTENSION, text=True, check=True)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "lib"))
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.delenv("MKL_NUM_THREADS", raising=False)
    monkeypatch.setenv("OWN_TILE", "16")
    (tmp_path / "lib/lazy.py").write_text(READS_VARIABLES)
    run = start(grid_spec(tmp_path, 4, SET_UP), "--workers", 1, "--max-tasks", 1)
    stopped_at_the_gate(run, tmp_path)
    before = {name: (tmp_path / name).read_bytes() for name in LOADED}
    for name in LOADED:
        append(tmp_path / name)
    with monkeypatch.context() as changed:
        changed.delenv("OMP_NUM_THREADS")
        changed.setenv("MKL_NUM_THREADS", "2")
        changed.setenv("OWN_TILE", "32")
        changed.setenv("OWN_MODE", "fast")
        refusal = gpumon("resume", run.path, expect=2).stderr
    assert [name for name in LOADED if f"{name.split('/', 1)[1]} has changed" not in refusal] == []
    assert "$OMP_NUM_THREADS was 1 and is now unset" in refusal
    assert "$MKL_NUM_THREADS was unset and is now 2" in refusal
    assert "the variable OWN_TILE in lazy.py was 16 and is now 32" in refusal
    assert "the variable OWN_MODE in the spec was unset and is now fast" in refusal
    assert "generated" not in refusal
    for name, value in (("OWN_TOKEN", "madeup"), ("OWN_DATA", "/data"), ("SLURM_JOB_ID", "7")):
        monkeypatch.setenv(name, value)
    for name, content in before.items():
        (tmp_path / name).write_bytes(content)
    gpumon("resume", run.path)
    run.assert_each_once(4)


def test_another_copy_on_the_search_path_counts_only_if_it_differs(
    tmp_path_factory, start, monkeypatch
):
    folder, *copies = (tmp_path_factory.mktemp("each") for _ in range(4))
    for copy, text in zip(copies, ("A = 1", "A = 2", "A = 1"), strict=True):
        (copy / "fast.py").write_text(text)
    monkeypatch.setenv("PYTHONPATH", str(copies[0]))
    run = start(grid_spec(folder, 3, "import fast\nif i == 1: wait_at('gate')"), "--workers", 1)
    stopped_at_the_gate(run, folder)
    monkeypatch.setenv("PYTHONPATH", str(copies[1]))
    assert "fast.py has changed" in gpumon("resume", run.path, expect=2).stderr
    monkeypatch.setenv("PYTHONPATH", str(copies[2]))
    gpumon("resume", run.path)


def test_an_edit_that_a_later_worker_loads_ends_the_run_before_it_is_timed(
    tmp_path_factory, start, monkeypatch
):
    folder, library = (tmp_path_factory.mktemp("each") for _ in range(2))
    (library / "fast.py").touch()
    monkeypatch.setenv("PYTHONPATH", str(library))
    spec = grid_spec(folder, 3, "if i == 1: wait_at('gate')\nimport fast")
    run = start(spec, "--workers", 1, "--max-tasks", 1)
    reached(folder, "gate")
    append(library / "fast.py")
    (folder / "gate").touch()
    state = run.finish()
    assert (state.state, state.done) == ("failed", 1)
    assert "fast.py has changed" in state.status.reason
    gpumon("resume", run.path, "--allow-changes")
    run.assert_each_once(3)


def test_a_sweep_that_recorded_no_variables_resumes_under_the_same_threads(
    tmp_path, start, monkeypatch
):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    run = start(grid_spec(tmp_path, 3, "if i == 1: wait_at('gate')"), "--workers", 1)
    stopped_at_the_gate(run, tmp_path)
    events = [decode_event(line) for line in run.folder.journal.read_bytes().splitlines()]
    for plan in (each for each in events if isinstance(each, Planned)):
        for name in [each for each in plan.identity if each[0] == "$" or "cores" in each]:
            del plan.identity[name]
    run.folder.journal.write_bytes(b"".join(map(encode, events)))
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    assert "$OMP_NUM_THREADS was 1" in gpumon("resume", run.path, expect=2).stderr
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    gpumon("resume", run.path)
    run.assert_each_once(3)


@pytest.mark.parametrize("recycling", [(), ("--max-tasks", 1)])
def test_nothing_is_timed_on_the_cpu_while_another_worker_loads_or_sets_up(
    tmp_path, tune, recycling
):
    body = """
    def spend(name, seconds):
        began = time.monotonic()
        time.sleep(seconds)
        note(name, [began, time.monotonic()])
        return 1

    spend("busy", 0.3)

    @gpumon.kernel(space={"i": range(4)})
    def k(config, shape, device):
        is_slow = config["i"] == 1 and not (HERE / "once").exists()
        is_slow and (HERE / "once").touch()
        spend("busy", 1.5 if is_slow else 0.02)
        return gpumon.Case(work, timer=lambda run: spend("timed", 0.005))
    """
    tune(write_spec(tmp_path, body), "--workers", 2, *recycling)
    busy, timed = (
        [json.loads(line) for line in (tmp_path / name).read_text().splitlines()]
        for name in ("busy", "timed")
    )
    assert timed
    assert [(a, b) for a in timed for b in busy if a[0] < b[1] and b[0] < a[1]] == []


def test_a_shard_does_not_start_on_other_code_than_its_siblings_ran(tmp_path):
    spec, out = grid_spec(tmp_path, 4), tmp_path / "run"
    gpumon("tune", spec, "--shard", "0/2", "--out", out)
    append(spec)
    refusal = gpumon("tune", spec, "--shard", "1/2", "--out", out, expect=2).stderr
    assert "the spec has changed" in refusal
    gpumon("resume", out / "shard-1", "--allow-changes")
    assert json.loads(gpumon("report", out, "--json").stdout)["trials"] == {"total": 4, "ok": 4}


def test_a_set_up_that_hangs_asleep_does_not_hold_the_others_up(tmp_path, start):
    spec = grid_spec(tmp_path, 4, "while i == 0 and not (HERE / 'gate').exists(): time.sleep(0.2)")
    run = start(spec, "--device", "cpu", "--workers", 2)
    run.until(lambda state: state.done == 3)
    (tmp_path / "gate").touch()
    run.finish()
    run.assert_each_once(4)
