"""Driving the real `gpumon` command, and waiting for what it does."""

import contextlib
import importlib.util
import json
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import psutil

from gpumon.protocol.events import Trial
from gpumon.runlog.folder import RunFolder
from gpumon.runlog.parts import is_live
from gpumon.sources.folder import FolderSource

MIB, GIB = 1 << 20, 1 << 30
LOGS = Path(__file__).parent / "data" / "logs"
STANDIN = Path(__file__).parent / "standin"
GPU_0, GPU_1 = (f"GPU-57a0000{n}-0000-4000-8000-00000000000{n}" for n in (0, 1))
"""The stand-in's UUIDs."""
GPUMON = [sys.executable, "-m", "gpumon"]

TAKE = """\
import torch

def take(mib):
    return torch.empty(mib << 20, dtype=torch.uint8, device="cuda")
"""
PRELUDE = """\
import ctypes, os, signal, subprocess, sys, time
from pathlib import Path
import gpumon

HERE = Path(__file__).parent
KEPT = []

def leak(mib):
    KEPT.append(b"x" * (mib << 20))

def wait_at(gate):
    (HERE / f"{gate}.reached").write_text(str(os.getpid()))
    while not (HERE / gate).exists():
        time.sleep(0.005)

def note(name, text):
    with open(HERE / name, "a") as file:
        file.write(f"{text}\\n")

def work():
    return sum(range(200))

"""


def _build(source, library, *options):
    command = ["cc", "-std=c11", "-O2", "-shared", "-fPIC", f"-Wl,-soname,{library.name}"]
    subprocess.run([*command, "-o", library, STANDIN / source, *options], check=True)


def build_drivers(folder):
    """The stand-in libraries, in a folder that serves as LD_LIBRARY_PATH and as ROCM_HOME."""
    _build("nvml.c", folder / "libnvidia-ml.so.1")
    _build("amdsmi.c", folder / "libamd_smi.so")
    (folder / "lib").symlink_to(".")
    return folder


def build_cuda(folder):
    """Against the headers that came with PyTorch, since CUDA 12 and 13 differ. None without any."""
    torch = importlib.util.find_spec("torch")
    site = Path(torch.origin).parent.parent if torch else folder
    headers = next(site.glob("nvidia/*/include/cuda_runtime_api.h"), None)
    if headers is None:
        return None
    options = ["-pthread", "-ldl", "-Wl,-Bsymbolic-functions", "-isystem", headers.parent]
    options += ["-isystem", site / "triton/backends/nvidia/include"]  # the runtime's lack crt/
    _build("cuda/cuda.c", folder / "libcuda.so.1", *options)
    _build("cuda/nvml.c", folder / "libnvidia-ml.so.1", *options)
    (folder / "libcuda.so").symlink_to("libcuda.so.1")
    return folder


def write_spec(folder, body, name="spec.py"):
    path = Path(folder) / name
    path.write_text(PRELUDE + textwrap.dedent(body))
    return path


def grid_spec(folder, count, setup="pass"):
    """A kernel with ``i`` in ``range(count)``, which runs ``setup`` before it is timed."""
    body = textwrap.indent(textwrap.dedent(setup), "    ")
    head = f"@gpumon.kernel(space={{'i': range({count})}})\ndef k(config, shape, device):\n"
    return write_spec(folder, f"{head}    i = config['i']\n{body}\n    return work\n")


def gpu_spec(folder, count, setup, timed="x.zero_"):
    """The same with PyTorch, where ``take`` allocates on the GPU and ``x`` is a small tensor."""
    body = textwrap.indent(textwrap.dedent(setup), "    ")
    return write_spec(
        folder,
        f"{TAKE}\n@gpumon.kernel(space={{'i': range({count})}})\ndef k(config, shape, device):\n"
        f"    i, x = config['i'], torch.empty(8, device=device)\n{body}\n    return {timed}\n",
    )


def gpumon(*arguments, expect=0, timeout=200, **options):
    done = subprocess.run(
        [*GPUMON, *map(str, arguments)], capture_output=True, text=True, timeout=timeout, **options
    )
    assert expect is None or done.returncode == expect, done.stdout + done.stderr
    return done


def wait_for(condition, timeout_s=60, pause=time.sleep):
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, "timed out"
        pause(0.02)
    return value


def is_running(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


class Run:
    """A run folder, live or finished."""

    def __init__(self, path):
        self.path = Path(path)
        self.folder = RunFolder.open(self.path)

    @property
    def state(self):
        return FolderSource(self.folder).snapshot()

    @property
    def backend(self):
        return psutil.Process(wait_for(lambda: self.state.began).pid)

    def until(self, condition):
        def check():
            state = self.state
            return state if condition(state) else None

        return wait_for(check)

    def finish(self):
        wait_for(lambda: not is_live(self.folder), 200)
        return self.state

    def ctl(self, *arguments, expect=0):
        return gpumon("ctl", self.path, *arguments, expect=expect)

    def report(self):
        return json.loads(gpumon("report", self.path, "--json").stdout)

    def events(self, kind):
        return [each for each in FolderSource(self.folder).events() if type(each) is kind]

    def notices(self, *kinds):
        return [notice for notice in self.state.log.notices if notice.kind in kinds]

    def outcomes(self, parameter):
        trials = self.events(Trial)
        by_value = {trial.candidate.config[parameter]: trial.outcome for trial in trials}
        assert len(by_value) == len(trials), "a candidate has two rows"
        return by_value

    def assert_each_once(self, count):
        assert {i: each.status for i, each in self.outcomes("i").items()} == dict.fromkeys(
            range(count), "ok"
        )


def reached(folder, gate):
    """The PID of the worker that is waiting at a gate."""
    path = Path(folder) / f"{gate}.reached"
    return int(wait_for(lambda: path.exists() and path.read_text()))
