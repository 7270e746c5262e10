"""A vendor's sampler process: one line of readings for each line on its standard input."""

import os
import queue
import sys
import threading
import time
from collections.abc import Callable
from importlib import import_module

import msgspec

from gpumon import prctl
from gpumon.sensors.readings import Device, GpuReading, GpuReadings, Opener, Unopened
from gpumon.sensors.starvation import OwnTime

VENDORS = {"nvidia": "NVIDIA", "amd": "AMD"}
_MODULES = {"nvidia": "nvml", "amd": "amd"}
_THREAD_SAFE = {"nvidia"}
"""Any other library is called from the main thread alone, so a hung call silences the sampler."""
_WAIT_S = 0.5
_HUNG_AFTER_S = 3.0
_STALE_AFTER_S = 10.0


def _start_thread(work: Callable[..., None], *arguments: object) -> threading.Thread | None:
    """None if threads have run out."""
    thread = threading.Thread(target=work, args=arguments, daemon=True)
    try:
        thread.start()
    except RuntimeError:
        return None
    return thread


def _read(device: Device) -> GpuReading:
    try:
        return device.read()
    except Exception as error:  # bindings raise anything when a driver surprises them
        problem = f"{VENDORS[device.gpu.vendor]} GPU {device.gpu.index} cannot be read"
        return GpuReading(device.gpu, problem=f"{problem}: {error!r}")


class _Openers:
    """Opens the cards. On threads, one that is slow joins in when it is ready."""

    def __init__(self, vendor: str, openers: list[Opener], on_threads: bool) -> None:
        self._vendor, self._waited, began_s = vendor, OwnTime(os.getpid()), time.monotonic()
        self._results: dict[int, list[Device] | Unopened | None]
        self._results = dict.fromkeys(range(len(openers)))
        self.unopened: list[Unopened] = []
        threads = []
        for index, opener in enumerate(openers):
            if on_threads and (thread := _start_thread(self._open, index, opener)):
                threads.append(thread)
            else:
                self._open(index, opener)
        for thread in threads:
            thread.join(max(0, began_s + 2 * _WAIT_S - time.monotonic()))

    def take(self) -> list[Device]:
        devices = []
        if self._results:
            self._waited.check()
        for index, result in list(self._results.items()):
            if result is None:
                continue
            del self._results[index]
            if isinstance(result, Unopened):
                self.unopened.append(result)
            else:
                devices += result
        return devices

    def waiting(self, hung: bool) -> list[str]:
        is_late = self._waited.seconds > _STALE_AFTER_S
        return [f"{self._vendor} GPU {index}" for index in self._results if is_late == hung]

    def _open(self, index: int, opener: Opener) -> None:
        try:
            self._results[index] = opener()
        except Unopened as error:
            self._results[index] = error
        except Exception as error:
            why = f"{self._vendor} GPU {index} cannot be opened: {error!r}"
            self._results[index] = Unopened(why)


class _Readers:
    """Reads the GPUs on threads, so that one that hangs costs only its own readings."""

    def __init__(self, devices: list[Device]) -> None:
        self._devices = devices
        self._asked: dict[int, tuple[float, OwnTime]] = {}
        self._waiting: queue.SimpleQueue[int] = queue.SimpleQueue()
        self._answers: dict[int, GpuReading] = {}
        self._settled = threading.Event()
        self._awaited: set[int] = set()
        self._threads = 0

    def read(self) -> tuple[list[GpuReading], list[str]]:
        """The readings that are in, and the GPUs that are still being read."""
        self._awaited = {n for n in range(len(self._devices)) if n not in self._asked}
        self._settled.clear()
        for index in sorted(self._awaited):
            self._asked[index] = time.monotonic(), OwnTime(os.getpid())
            self._waiting.put(index)
        # One thread costs least. More are added only while calls keep the others waiting.
        deadline_s = time.monotonic() + _WAIT_S
        while self._awaited and time.monotonic() < deadline_s:
            if self._threads and self._settled.wait(_WAIT_S / 25):
                break
            if not self._waiting.empty() and self._threads < len(self._devices):
                self._threads += _start_thread(self._serve) is not None
                if not self._threads:
                    self._read_next()
        readings, pending = [], []
        for index, gpu in enumerate(device.gpu for device in self._devices):
            asked_s, waited = self._asked[index]
            if answer := self._answers.pop(index, None):
                del self._asked[index]
            if answer and time.monotonic() - asked_s < _STALE_AFTER_S:
                readings.append(answer)
            elif (waited.seconds if answer else waited.check()) < _HUNG_AFTER_S:
                pending.append(gpu.uuid)
            else:
                problem = f"{VENDORS[gpu.vendor]} GPU {gpu.index} does not answer"
                readings.append(GpuReading(gpu, problem=problem))
        return readings, pending

    def _serve(self) -> None:
        while True:
            self._read_next()

    def _read_next(self) -> None:
        index = self._waiting.get()
        self._answers[index] = _read(self._devices[index])
        self._awaited.discard(index)
        if not self._awaited:
            self._settled.set()


def main(vendor: str, parent_pid: int) -> None:
    prctl.die_with_parent(parent_pid)
    with os.fdopen(os.dup(1), "wb") as answers:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # bindings print when their library is missing
        try:
            cards, about = import_module(f"gpumon.sensors.{_MODULES[vendor]}").open_devices()
        except Exception as error:
            cards = []
            about = GpuReadings(problem=f"{VENDORS[vendor]}'s bindings fail: {error!r}")
        on_threads = vendor in _THREAD_SAFE
        devices: list[Device] = []
        openers, readers = _Openers(VENDORS[vendor], cards, on_threads), _Readers(devices)
        for _ in sys.stdin.buffer:
            devices += openers.take()
            readings, pending = readers.read() if on_threads else (list(map(_read, devices)), [])
            hung = [f"{name} does not answer" for name in openers.waiting(hung=True)]
            faults = [str(each) for each in openers.unopened if each.faulty]
            notes = [str(each) for each in openers.unopened if not each.faulty]
            remedy = about.remedy or next((each.remedy for each in openers.unopened), None)
            has_other_fault = faults or hung or any(each.problem for each in readings)
            answer = msgspec.structs.replace(
                about,
                readings=readings,
                pending=pending + openers.waiting(hung=False),
                problem=about.problem or "; ".join(faults + hung) or None,
                note=about.note or "; ".join(notes) or None,
                remedy=None if has_other_fault else remedy,
            )
            answers.write(msgspec.json.encode(answer) + b"\n")
            answers.flush()


if __name__ == "__main__":
    try:
        main(sys.argv[1], int(sys.argv[2]))
    except BrokenPipeError:  # its backend was killed
        os._exit(0)
