import contextlib
import importlib.util
import itertools
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

pytest.register_assert_rewrite("support")

from support import MIB, Run, build_cuda, build_drivers, gpumon, wait_for  # noqa: E402

from gpumon.runlog.home import list_runs  # noqa: E402

os.environ.setdefault("QT_QPA_PLATFORM", "offscreen")

# `nohup` and a shell's `&` ignore these. A child would inherit that, but it inherits no handler.
for number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT):
    if signal.getsignal(number) == signal.SIG_IGN:
        signal.signal(number, lambda *_: None)

# pytest-qt stops pytest from starting where Qt does not load, and the GPU tests must run there.
pytest_plugins = []
with contextlib.suppress(ImportError):
    import PySide6.QtWidgets  # noqa: F401

    pytest_plugins = ["pytestqt.plugin"] if importlib.util.find_spec("pytestqt") else []


def pytest_terminal_summary(terminalreporter):
    if not pytest_plugins:
        terminalreporter.write_line("The window was not tested: Qt does not load. Run install.sh.")


def pytest_ignore_collect(collection_path, config):
    if collection_path.name == "gui" and not pytest_plugins:
        return True
    only_gpu = config.getoption("markexpr") == "gpu"
    return (only_gpu and collection_path.name in ("cuda", "gui", "process", "unit")) or None


@pytest.fixture(autouse=True)
def private_home(tmp_path, tmp_path_factory, monkeypatch):
    """Each test has its own runs, and none of them outlives it."""
    monkeypatch.setenv("GPUMON_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path_factory.getbasetemp() / "triton"))
    for name in ("DBUS_SESSION_BUS_ADDRESS", "DISPLAY", "WAYLAND_DISPLAY"):  # no notifications
        monkeypatch.delenv(name, raising=False)
    monkeypatch.chdir(tmp_path)
    yield
    for folder, summary in list_runs():
        assert not folder.backend_log.exists() or "Traceback" not in folder.backend_log.read_text()
        if folder.has_backend() and summary.pid:
            with contextlib.suppress(psutil.NoSuchProcess):
                backend = psutil.Process(summary.pid)
                if str(folder.path) in backend.cmdline():
                    backend.kill()


@pytest.fixture
def no_gpu(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


@pytest.fixture
def tune(tmp_path):
    """Runs a sweep to its end."""
    numbers = itertools.count()

    def run(*arguments, expect=0):
        out = tmp_path / f"run{next(numbers)}"
        done = gpumon("tune", *arguments, "--out", out, expect=expect)
        finished = Run(out)
        finished.stdout, finished.stderr = done.stdout, done.stderr
        return finished

    return run


@pytest.fixture
def start(tune):
    """Starts a sweep, and leaves it going."""
    return lambda *arguments: tune(*arguments, "--detach", "--interval", "0.1")


@pytest.fixture(scope="session")
def driver_libraries(tmp_path_factory):
    return build_drivers(tmp_path_factory.mktemp("drivers"))


@pytest.fixture
def drivers(driver_libraries, tmp_path, monkeypatch):
    """Puts the stand-in drivers in front of any real ones. Call it to say what they report."""
    monkeypatch.setenv("LD_LIBRARY_PATH", str(driver_libraries), prepend=os.pathsep)
    monkeypatch.setenv("STANDIN_GPUS", str(tmp_path / "gpus"))
    monkeypatch.setenv("GPUMON_SYSFS", str(tmp_path / "sys"))
    monkeypatch.setenv("ROCM_HOME", str(driver_libraries))
    for vendor in ("CUDA", "HIP", "ROCR"):
        monkeypatch.delenv(f"{vendor}_VISIBLE_DEVICES", raising=False)

    def describe(*lines):
        text = "\n".join(lines) + "\n"
        (tmp_path / "gpus.new").write_text(text, errors="surrogateescape")
        (tmp_path / "gpus.new").replace(tmp_path / "gpus")

    return describe


@pytest.fixture(scope="session")
def cuda_libraries(tmp_path_factory):
    return build_cuda(tmp_path_factory.mktemp("cuda")) or pytest.skip("PyTorch is no CUDA build")


class Cards:
    """Made-up GPUs under the real PyTorch, Triton and pynvml. Call it to say what they are."""

    def __init__(self, describe, claims):
        self._describe, self._claims, self.others = describe, claims, []

    def __call__(self, *lines):
        self._describe(*lines)

    def claims(self):
        """Each allocation's GPU and PID, and how full it left that GPU."""
        lines = self._claims.read_text().splitlines() if self._claims.exists() else []
        return [(int(gpu), int(pid), float(share)) for gpu, pid, share in map(str.split, lines)]

    def fullest(self):
        return max(share for *_, share in self.claims())

    def other_program(self, gpu, mib=0):
        """It holds a context, and this much more, until it is killed."""
        code = (
            "import ctypes as c, sys; cuda = c.CDLL('libcuda.so.1')\n"
            f"assert not cuda.cudaSetDevice({gpu})\n"
            f"assert not cuda.cudaMalloc(c.byref(c.c_void_p()), c.c_size_t({mib} << 20))\n"
            "print(flush=True); sys.stdin.read()"
        )
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self.others.append(process := subprocess.Popen([sys.executable, "-c", code], **pipes))
        assert process.stdout.readline()
        return process


@pytest.fixture
def cuda(cuda_libraries, drivers, tmp_path, monkeypatch):
    """Gives every process that the test starts two GPUs of 8 GiB."""
    monkeypatch.setenv("LD_LIBRARY_PATH", str(cuda_libraries), prepend=os.pathsep)
    monkeypatch.setenv("LD_PRELOAD", str(cuda_libraries / "libcuda.so.1"))
    monkeypatch.setenv("TRITON_LIBCUDA_PATH", str(cuda_libraries))
    monkeypatch.setenv("TORCH_CUDNN_SDPA_DEPRIORITIZED", "1")
    monkeypatch.setenv("STANDIN_CLAIMS", str(tmp_path / "claims"))
    cards = Cards(drivers, tmp_path / "claims")
    cards("gpu 0 name=H100 total=8G", "gpu 1 name=H100 total=8G")
    yield cards
    for process in cards.others:
        process.communicate()


@pytest.fixture
def small_cgroup():
    """Puts its caller in a real memory cgroup of 250 MiB, where this user may make one."""
    if psutil.swap_memory().total:
        pytest.skip("with swap, a full cgroup is slow rather than deadly")
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers in ("memory", ""):
            group = Path("/sys/fs/cgroup", controllers, path.lstrip("/"), f"gpumon-{os.getpid()}")
            limit = group / ("memory.limit_in_bytes" if controllers else "memory.max")
            break
    else:
        pytest.skip("this machine has no memory cgroups")
    try:
        group.mkdir()
        with limit.open("r+") as file:
            file.write(str(250 * MIB))
    except OSError:
        with contextlib.suppress(OSError):
            group.rmdir()
        pytest.skip("this user cannot make a memory cgroup")
    yield lambda: (group / "cgroup.procs").write_text("0")
    wait_for(lambda: not (group / "cgroup.procs").read_text())
    group.rmdir()
