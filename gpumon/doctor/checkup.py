"""What works on this machine, what does not, and the remedy. Whatever may hang runs apart."""

import json
import os
import platform
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any, Literal

from gpumon.launch.environments import is_bundled
from gpumon.protocol.records import Gpu
from gpumon.runlog.home import home
from gpumon.sensors import attribution, memory, processes
from gpumon.sensors.gpu_sampler import VENDORS
from gpumon.sensors.gpu_source import GpuSource
from gpumon.sensors.readings import GpuReadings
from gpumon.units import GIB, format_size
from gpumon.version import VERSION

_DRIVER_PATIENCE_S = 15.0
_PYTHON_PATIENCE_S = 120.0
_FILES_PER_WORKER = 8
_NEED_A_DISPLAY = ("", "xcb", "wayland")
_DRIVER_REMEDY = "Look for the driver's errors in `dmesg`. It may take a GPU reset, or a reboot."
_TORCH = """
import torch
built = f"CUDA {torch.version.cuda}" if torch.version.cuda else torch.version.hip and "ROCm"
answer = [torch.__version__, built, torch.cuda.device_count() if torch.cuda.is_available() else 0]
"""
_TRITON = """
import os, sysconfig, triton
answer = [triton.__version__, os.path.exists(sysconfig.get_paths()["include"] + "/Python.h")]
"""
_QT = """
from gpumon.errors import GpumonError
from gpumon.gui.preflight import require_display
try:
    require_display()
except GpumonError as error:
    raise SystemExit(str(error))
import PySide6
from gpumon.gui.app import create_application
answer = f"PySide6 {PySide6.__version__}, on {create_application().platformName()}"
"""
_SPEC = """
import gpumon

@gpumon.kernel(space={"n": [100]})
def doctor(config, shape, device):
    return lambda: sum(range(config["n"]))
"""


@dataclass(frozen=True)
class Check:
    """``absent`` is no fault. ``fatal`` means that no sweep can run."""

    name: str
    status: Literal["ok", "absent", "warning", "problem", "fatal"]
    detail: str
    remedy: str = ""


def check_machine(python: str) -> tuple[list[Check], list[Gpu]]:
    with ThreadPoolExecutor(4) as threads:
        spawn, qt = threads.submit(check_spawn, python), threads.submit(check_qt)
        checks, gpus = check_gpus()
        triton = threads.submit(check_triton, python, gpus)
        checks += [check_torch(python, gpus), triton.result(), spawn.result()]
        return [*checks, check_shared_memory(), *check_limits(), check_home(), qt.result()], gpus


def check_versions(python: str) -> tuple[list[Check], list[Gpu]]:
    """Those that a bug report needs."""
    system = f"Python {platform.python_version()}, {platform.platform()}"
    checks, gpus = check_gpus()
    with ThreadPoolExecutor(2) as threads:
        checks += threads.map(lambda check: check(python, gpus), (check_torch, check_triton))
    own = Check("gpumon", "ok", f"{VERSION} on {system}")
    return [own, *(check for check in checks if check.status != "absent")], gpus


def ask_python(python: str, code: str) -> tuple[Any, str]:
    """The value that ``code`` leaves in ``answer``, or else why it failed."""
    script = f"{code}\nimport json; print(); print(json.dumps(answer))"
    try:
        done = subprocess.run(
            [python, "-c", script], capture_output=True, timeout=_PYTHON_PATIENCE_S, cwd="/"
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return None, "it hangs" if isinstance(error, subprocess.TimeoutExpired) else str(error)
    try:
        return json.loads(done.stdout.splitlines()[-1]), ""
    except (IndexError, ValueError):
        said = done.stderr.decode(errors="replace").strip().removeprefix("gpumon: ")
        return None, said[-2000:] or f"it ended with code {done.returncode}"


def check_gpus() -> tuple[list[Check], list[Gpu]]:
    sources = [GpuSource(vendor) for vendor in VENDORS]
    deadline_s, checks = time.monotonic() + _DRIVER_PATIENCE_S, []
    for source in sources:
        source.ask()
    for source in sources:
        answer = None
        while (answer is None or answer.pending) and time.monotonic() < deadline_s:
            source.wait(0.2)
            answer = source.receive()
            if answer and answer.pending:
                source.ask()
        source.close()
        checks += _judge_driver(source)
    return checks, [gpu for source in sources for gpu in source.gpus.values()]


def _judge_driver(source: GpuSource) -> list[Check]:
    vendor, name = VENDORS[source.vendor], f"{VENDORS[source.vendor]} driver"
    package = {"nvidia": "nvidia-ml-py", "amd": "amdsmi"}[source.vendor]
    answer = source.latest or GpuReadings(problem=f"{vendor}'s driver does not answer")
    found, remedy = f"{len(source.gpus)} found: {answer.source}", answer.remedy or _DRIVER_REMEDY
    if answer.problems:
        driver = Check(name, "problem", "; ".join(answer.problems), remedy)
    elif not source.gpus:
        advice = remedy if answer.note else f"If there is an {vendor} GPU, install its driver."
        driver = Check(name, "absent", answer.note or "none found", advice)
    elif answer.note:
        driver = Check(name, "warning", f"{found}. {answer.note}", remedy)
    else:
        driver = Check(name, "ok", found)
    checks = [driver]
    try:
        checks.append(Check(f"{vendor} bindings", "ok", f"{package} {metadata.version(package)}"))
    except metadata.PackageNotFoundError:
        if not answer.has_bindings:  # ROCm's own have no metadata
            advice = f"For an {vendor} GPU: {sys.executable} -m pip install {package}"
            if is_bundled():
                advice = f"For an {vendor} GPU, install ROCm's amd-smi-lib."
            checks.append(Check(f"{vendor} bindings", "absent", f"no {package}", advice))
    for reading in answer.readings:
        shares = attribution.attribute(
            reading.by_pid, (), set(), processes.exists, processes.in_container()
        )
        is_sliced = any(gpu.parent == reading.gpu.uuid for gpu in source.gpus.values())
        unsized = None in (reading.by_pid or {}).values()
        if reading.values and not is_sliced and (shares.why_not or unsized):
            advice = "In a container, use --pid=host. PyTorch's own figures are used meanwhile."
            why = shares.why_not or attribution.NO_FIGURES
            return [*checks, Check(f"{vendor} processes", "warning", why, advice)]
    return checks


def _import_failure(name: str, python: str, said: str) -> Check:
    install = f"{python} -m pip install {name}, or name another Python with --python."
    if f"No module named '{name}'" in said:
        return Check(name, "warning", f"not installed in {python}", install)
    return Check(name, "problem", f"cannot be imported: {said.splitlines()[-1]}", install)


def check_torch(python: str, gpus: list[Gpu]) -> Check:
    answer, said = ask_python(python, _TORCH)
    if answer is None:
        return _import_failure("torch", python, said)
    version, built, count = answer
    detail = f"{version}, {f'built for {built}' if built else 'a CPU build'}, sees {count} GPU(s)"
    if count or not gpus:
        return Check("torch", "ok", detail)
    if all(gpu.visible is False for gpu in gpus):
        remedy = "Unset or correct the *_VISIBLE_DEVICES variables."
        return Check("torch", "warning", detail, remedy)
    vendors = " or ".join(sorted({"ROCm" if gpu.vendor == "amd" else "CUDA" for gpu in gpus}))
    remedy = f"Install a {vendors} build that your driver supports."
    return Check("torch", "problem", detail, remedy)


def check_triton(python: str, gpus: list[Gpu]) -> Check:
    answer, said = ask_python(python, _TRITON)
    if answer is None:
        return _import_failure("triton", python, said)
    version, has_headers = answer
    compilers = (os.environ.get("CC", "gcc"), "gcc", "clang")
    if gpus and not (has_headers and any(map(shutil.which, compilers))):
        remedy = "Install gcc and Python's headers (python3-dev)."
        return Check("triton", "problem", f"{version}, but it cannot build its launchers", remedy)
    return Check("triton", "ok", version)


def check_spawn(python: str) -> Check:
    """A whole sweep of one candidate."""
    with tempfile.TemporaryDirectory(prefix="gpumon-") as folder:
        Path(folder, "doctor.py").write_text(_SPEC)
        try:
            done = subprocess.run(
                [sys.executable, "-m", "gpumon", "tune", "doctor.py", "--python", python],
                capture_output=True,
                timeout=_PYTHON_PATIENCE_S,
                cwd=folder,
                env={**os.environ, "GPUMON_HOME": folder},
            )
        except subprocess.TimeoutExpired:
            return Check("spawn", "fatal", "a worker hangs", "Name another Python with --python.")
    if done.returncode == 0:
        return Check("spawn", "ok", "a spawn-started worker timed a candidate")
    said = done.stderr.decode(errors="replace").rpartition("gpumon: ")[2].partition("\n")[0]
    return Check("spawn", "fatal", said, "Name a working Python, 3.10 or newer, with --python.")


def check_qt() -> Check:
    answer, said = ask_python(sys.executable, _QT)
    if answer:
        return Check("Qt", "ok", answer)
    has_display = os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY")
    is_headless = not has_display and os.environ.get("QT_QPA_PLATFORM", "") in _NEED_A_DISPLAY
    problem, _, remedy = said.partition("\n")
    return Check("Qt", "absent" if is_headless else "problem", problem, remedy)


def check_shared_memory() -> Check:
    remedy = "Start the container with --shm-size=8g or --ipc=host, or mount a larger tmpfs."
    if not os.access("/dev/shm", os.W_OK):
        return Check("/dev/shm", "problem", "cannot be written, and PyTorch needs it", remedy)
    free_bytes = shutil.disk_usage("/dev/shm").free
    if free_bytes < GIB:
        return Check("/dev/shm", "warning", f"only {format_size(free_bytes)} free", remedy)
    return Check("/dev/shm", "ok", f"{format_size(free_bytes)} free")


def check_limits() -> list[Check]:
    import resource

    room = memory.host().read()
    swap = f"{format_size(room.swap_total_bytes)} of swap" if room.swap_total_bytes else "no swap"
    detail = (
        f"{format_size(room.limit_bytes)}, set by {'the cgroup' if room.by_cgroup else 'RAM'}; "
        f"{format_size(room.available_bytes)} available; {swap}"
    )
    detail += {
        "throttle": "; past the limit (memory.high), a job is slowed to a crawl",
        "kill_all": "; an OOM kill ends the whole container, so the guard keeps a wider margin",
    }.get(room.overrun, "")
    checks = [Check("memory limit", "ok", detail)]
    if (room.available_bytes or 0) < 2 * GIB:
        remedy = "A worker with PyTorch takes 300 MiB or more. Use few, or raise the limit."
        checks = [Check("memory limit", "warning", detail, remedy)]
    if (address_space := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
        remedy = "CUDA reserves far more than it uses. Run: ulimit -v unlimited"
        checks.append(Check("address space", "warning", format_size(address_space), remedy))
    files = os.sysconf("SC_OPEN_MAX")
    detail = f"{files:,}, enough for {files * 3 // 4 // _FILES_PER_WORKER:,} workers"
    remedy = "" if files >= 1024 else "Run: ulimit -n 4096"
    return [*checks, Check("open files", "warning" if remedy else "ok", detail, remedy)]


def check_home() -> Check:
    folder = next(each for each in (home(), *home().parents) if os.access(each, os.F_OK))
    remedy = "Set GPUMON_HOME to another folder, or use --out."
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        return Check("run folder", "problem", f"{home()} cannot be written", remedy)
    free_bytes = shutil.disk_usage(folder).free
    detail = f"{home()}, with {format_size(free_bytes)} free"
    if free_bytes < GIB:
        return Check("run folder", "warning", detail, remedy)
    return Check("run folder", "ok", detail)
