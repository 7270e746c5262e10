"""What Triton prints under TRITON_PRINT_AUTOTUNING=1. It never prints a kernel's time.

    Autotuning kernel gemm with config BM: 256, num_warps: 8
    Autotuning failed with out of resource: shared memory, ...
    Triton autotuning for function gemm,
    with key as (2048, 'torch.float16'),
    finished after 3.10s,
    best config selected: BM: 128, num_warps: 4;

Older versions put the last four on one line, with no key. A key is named only with its winner, so
the configs that failed on that key wait for the winner's line.
"""

import re
from dataclasses import replace
from typing import Any

from gpumon.formats.tuner_logs.entries import UNKNOWN_KERNEL, Entry, LoggedTrial
from gpumon.formats.tuner_logs.lines import MAX_WRITERS, Line, PerWriter
from gpumon.formats.tuner_logs.values import MAX_ERROR, parse_config, status_of

HINTS = ("Autotuning ", "Triton autotuning ", "key as ", "finished after ", "g selected: ")

_TRYING = re.compile(r"Autotuning kernel (\S{1,300}) with config ")
_FAILED = re.compile(r"Autotuning failed with ")
_FUNCTION = re.compile(r"Triton autotuning for function ([^\s,]{1,300})")
_KEY = re.compile(r"with key as \(")
_BEST = re.compile(r"best config selected: ")
_POSITION = re.compile(r"at \d+:\d+:")
_MAX_WAITING = 1000


class TritonLines:
    def __init__(self) -> None:
        self._trying: PerWriter[tuple[str, str]] = PerWriter()  # kernel, config
        self._finished: PerWriter[tuple[str, dict[str, Any]]] = PerWriter()  # kernel, shape
        self._failures: list[LoggedTrial] = []
        self._winners: dict[tuple[str, str | None], list[str]] = {}  # by kernel and key
        self.unfinished: dict[tuple[str, str], str] = {}
        """Searches with no winner yet, by writer and kernel, and how far each has come."""

    def release(self) -> list[Entry]:
        """The failures whose search has named no key yet."""
        failures, self._failures = self._failures, []
        return list(failures)

    def read(self, line: Line) -> list[Entry]:
        text = line.text.rstrip()
        if found := _TRYING.search(text):
            writer, settings = line.writer(found.start()), text[found.end() :]
            self._trying.put(writer, (found[1], settings))
            if len(self.unfinished) < MAX_WRITERS or (writer, found[1]) in self.unfinished:
                self.unfinished[writer, found[1]] = f"{found[1]}, while it was trying {settings}"
            return []
        if found := _FAILED.search(text):
            if not (line.ended or text.endswith(".")):
                return []
            failure = self._failure(line.writer(found.start()), text[found.end() :])
            if failure.kernel == UNKNOWN_KERNEL:
                return [failure]
            self._failures.append(failure)
            return self.release() if len(self._failures) >= _MAX_WAITING else []

        function, key, best = _FUNCTION.search(text), _KEY.search(text), _BEST.search(text)
        if not (first := function or key or best):
            return []
        writer = line.writer(first.start())
        if function:
            self._finished.put(writer, (function[1], {}))
            for other, kernel in list(self.unfinished):
                if kernel == function[1] and (other == writer or not (other and writer)):
                    del self.unfinished[other, kernel]
        if key and (finished := self._finished.get(writer)):
            finished[1]["key"] = text[key.end() :].rpartition("),")[0].rstrip(",")
        if not best:
            return []
        kernel, shape = self._finished.pop(writer) or (UNKNOWN_KERNEL, {})
        settings, end, _ = text[best.end() :].rpartition(";")
        if not end:
            return []
        # A search must not replace another's winner: one of no key, or of another rank or start.
        winners = self._winners.setdefault((kernel, shape.get("key")), [])
        if not shape or settings not in winners:
            winners.append(settings)
        if (number := winners.index(settings) + 1 if shape else len(winners)) > 1:
            shape["search"] = number
        failures = [replace(each, shape=shape) for each in self._failures if each.kernel == kernel]
        self._failures = [each for each in self._failures if each.kernel != kernel]
        winner = LoggedTrial("triton", kernel, shape, parse_config(settings, ":"), "ok", None)
        return [*failures, winner]

    def _failure(self, writer: str, error: str) -> LoggedTrial:
        kernel, settings = self._trying.pop(writer) or (UNKNOWN_KERNEL, "")
        if (writer, kernel) in self.unfinished:
            self.unfinished[writer, kernel] = f"{kernel}, after a config failed"
        if _POSITION.fullmatch(error):  # the only error that Triton catches and words like this
            error = f"A static assertion failed {error[:-1]}"
        config = parse_config(settings, ":")
        return LoggedTrial("triton", kernel, {}, config, status_of(error), None, error[:MAX_ERROR])
