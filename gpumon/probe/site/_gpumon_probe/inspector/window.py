"""The time for which a process is traced, and the samples that it takes of itself meanwhile."""

from __future__ import annotations

import _tracemalloc
import atexit
import contextlib
import ctypes
import json
import os
import re
import sys
import threading
import time
import warnings
from typing import Any

from . import census, tracers
from .forks import held_off
from .rivals import Lookout
from .tracers import Json, Tracer

_TICK_S = 0.05
_SAMPLES = 60
_REST_AFTER_SAMPLE = 5  # times what it took
_ENOUGH = 10  # samples, or rests
_FEW_RESTS, _SLOW_TASKS = 4, 5  # these will do, once the window is this many times as long as asked
_SETTLING_S = 0.3
_FORK_WARNING = re.compile(r".* is multi-threaded, use of fork")
_WITH_MEMRAY = "With memray {}.{} or newer in this Python, native allocations are traced too."

_open: Window | None = None


def interrupt(why: str) -> None:
    if window := _open:
        window.close(why)


def rest() -> None:
    if window := _open:
        window.rest()


atexit.register(interrupt, "the process ended")


class _HeapInfo(ctypes.Structure):
    _fields_ = (("sizes", ctypes.c_size_t * 10),)


def _host_figures() -> Json:
    with open("/proc/self/statm", "rb") as file:
        _, resident, of_files = (
            int(n) * os.sysconf("SC_PAGE_SIZE") for n in file.read().split()[:3]
        )
    figures = {"resident": resident, "anonymous": resident - of_files}
    if _mallinfo:
        sizes = _mallinfo().sizes
        figures |= {"heap": sizes[4] + sizes[7], "heap_free": sizes[8]}
    return figures


if _mallinfo := getattr(ctypes.CDLL(None), "mallinfo2", None):  # from glibc 2.33
    _mallinfo.restype = _HeapInfo


class Window:
    """Tracing starts when it is made. A thread must then ``watch`` it."""

    def __init__(self, folder: str, is_profiled: bool, rests: bool = False) -> None:
        """A process that ``rests`` calls ``rest`` whenever it has no work in hand."""
        global _open
        self.folder, self._has_rests = folder, rests
        with open(f"{folder}/order", "rb") as file:
            self._order: Json = json.load(file)
        os.close(os.open(f"{folder}/log", os.O_CREAT | os.O_EXCL, 0o600))  # it may be asked twice
        self._undo = contextlib.ExitStack()
        self._notes: list[str] = []
        self._stacks: dict[Any, int] = {}
        self._memray: str | None = None
        self._taken, self._sample_at_s = {False: 0, True: 0}, {False: 0.0, True: 0.0}
        """By whether the sample is taken at rest."""
        self._tracers: list[Tracer] = []
        with held_off:
            _open, self._is_starting, self._began_s = self, True, time.monotonic()
            try:
                self._start(is_profiled)
            except Exception as error:
                self._is_starting = False
                self.close(f"it failed with {error!r}")
            self._began_s, self._is_starting = time.monotonic(), False

    @property
    def is_open(self) -> bool:
        return _open is self

    def watch(self) -> None:
        try:
            while self.is_open:
                if not os.path.exists(f"{self.folder}/order"):
                    self.close(None)
                elif any(each.is_full() for each in self._tracers):
                    self.close("the trace reached its limit in size")
                elif self._age_s() > self._order["at_most_s"] and self._taken[False] >= _ENOUGH:
                    self.close(None)
                self._sample(is_rest=False)
                time.sleep(_TICK_S)
        except Exception as error:  # such as a full disk
            self.close(f"it failed with {error!r}")
        with held_off:  # no thread may end while another one stops memray
            pass

    def rest(self) -> None:
        with contextlib.suppress(Exception):  # which must not reach the task's caller
            self._sample(is_rest=True)
        windows, rests = self._age_s() / self._order["for_s"], self._taken[True]
        if (windows > 1 and rests >= _ENOUGH) or (windows > _SLOW_TASKS and rests >= _FEW_RESTS):
            self.close(None)

    def close(self, why: str | None) -> None:
        """With a reason to cut it short, nobody is kept waiting for a census."""
        with held_off:
            if not self.is_open or self._is_starting:  # our own call has met the lookout
                return
            self._stop_tracers()
            with contextlib.suppress(Exception):
                try:
                    self._write(cut_short=why)
                    self._stacks.clear()
                    if not why:
                        self._write(census=census.take())
                    if not why and not self._has_rests:  # what a step holds is seldom in both
                        time.sleep(_SETTLING_S)
                        self._write(census=census.take())
                finally:
                    os.mkdir(f"{self.folder}/done")

    def _stop_tracers(self) -> None:
        global _open
        if self.is_open:
            _open = None
            with contextlib.suppress(Exception):
                self._undo.close()

    def _age_s(self) -> float:
        return time.monotonic() - self._began_s

    def _start(self, is_profiled: bool) -> None:
        with open("/proc/self/maps", errors="surrogateescape") as maps:
            loaded = {line[line.index("/") : -1] for line in maps if re.search(r"/.*\.so", line)}
        self._write(
            loaded=list(loaded),
            python=sys.executable,
            path=[os.path.abspath(each) for each in sys.path if isinstance(each, str)],
            standard=os.path.dirname(os.__file__),
            cwd=os.readlink("/proc/self/cwd"),
            is_native=self._order["is_native"],
        )
        self._undo.callback(Lookout(interrupt).close)
        self._hide_threads()
        self._tracers = [*self._host_tracer(is_profiled), *self._gpu_tracer()]
        names = [each.name for each in self._tracers]
        self._write(tracers=names, memray=self._memray, notes=self._notes)
        self._write(census=census.take())
        os.register_at_fork(after_in_child=self._stop_tracers)  # after memray's, or that would hang
        for tracer in self._tracers:
            tracer.start()
            self._undo.callback(tracer.stop)

    def _hide_threads(self) -> None:
        """From Python 3.12, a fork warns of any thread, and would of ours."""
        filters: Any = warnings.filters
        filters.insert(0, rule := ("ignore", _FORK_WARNING, DeprecationWarning, None, 0))
        self._undo.callback(filters.remove, rule)

    def _host_tracer(self, is_profiled: bool) -> list[Tracer]:
        package = tracers.find_memray(self._order["memray"])
        if "memray" in sys.modules:  # it may start at any time, and hooks what tracemalloc does
            self._notes.append("The job uses memray itself, so host memory was not traced.")
            return []
        if _tracemalloc.is_tracing():
            self._notes.append("The job runs tracemalloc itself, so only its traces were read.")
        elif is_profiled or getattr(threading, "_profile_hook", None):
            self._notes.append("memray would replace the job's profiler, so it was not used.")
        elif "greenlet" in sys.modules:  # it follows their switches only if the job imported it
            self._notes.append("The job uses greenlets, so memray was not used.")
        elif not package:
            hint = _WITH_MEMRAY.format(*tracers.OLDEST_MEMRAY)
            self._notes.append(f"Only Python's allocations were traced. {hint}")
        else:
            try:
                memray = tracers.Memray(package, f"{self.folder}/capture", self._order)
            except Exception as error:
                self._notes.append(f"memray could not be used: {error!r}.")
            else:
                self._memray = package
                return [memray]
        return [tracers.Tracemalloc()]

    def _gpu_tracer(self) -> list[Tracer]:
        torch: Any = sys.modules.get("torch")
        if not (hasattr(torch, "nn") and torch.cuda.is_initialized()):
            return []
        if torch.cuda.get_allocator_backend() != "native":
            self._notes.append("GPU tensors were not traced: this allocator keeps no history.")
        elif torch._C._cuda_isHistoryEnabled():
            self._notes.append("The job records PyTorch's history itself, so that was left alone.")
        else:
            return [tracers.TorchHistory(torch)]
        return []

    def _sample(self, is_rest: bool) -> None:
        with held_off:
            began_s = time.monotonic()
            is_precious = is_rest and self._taken[True] < _ENOUGH // 2  # it may soon be replaced
            if not self.is_open or (began_s < self._sample_at_s[is_rest] and not is_precious):
                return
            at_unix_s, known, sizes, figures = time.time(), len(self._stacks), {}, _host_figures()
            for tracer in self._tracers:
                for stack, size in tracer.sizes().items():
                    sizes[self._stacks.setdefault(stack, len(self._stacks))] = size
                figures |= tracer.figures()
            pause_s = _REST_AFTER_SAMPLE * (time.monotonic() - began_s)
            every_s = min(self._order["for_s"] / _SAMPLES, max(_TICK_S, self._age_s() / 10))
            self._sample_at_s[is_rest] = time.monotonic() + max(every_s, pause_s)
            self._taken[is_rest] += 1
            if is_rest:
                time.sleep(2 * max((each.snapshot_s for each in self._tracers), default=0))
            stacks, span = list(self._stacks)[known:], (at_unix_s, time.time())
            self._write(span=span, is_rest=is_rest, stacks=stacks, sizes=sizes, figures=figures)

    def _write(self, **fields: Any) -> None:
        """No descriptor is kept, since the job may close any."""
        with open(f"{self.folder}/log", "a") as file:
            file.write(json.dumps(fields) + "\n")
