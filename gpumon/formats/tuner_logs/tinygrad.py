"""tinygrad's BEAM and kernel lines under DEBUG=2, and the step lines of its training examples.

   0.00s:                from   1 ->   1 actions   64   64   64
   0.52s:        90.91us          1/   7           32   64    2   64
   0.90s:        36.53us from   7 ->   7 actions   64   16    4   64
*** CPU        3 r_16_8_4   arg  3 mem   0.00 GB tm     39.24us/     2.16ms (...)
  1   36.00 ms run,   23.50 ms python,   12.50 ms CUDA * 6, 1170.00 loss, ...
    2 2.500 s step, 2.350 s gbs, 0.140 s optim, 0.010 s data, 10.9500 loss, ...
"""

import math
import re
from dataclasses import dataclass, field
from typing import Any

from gpumon.formats.prefixes import strip_colours
from gpumon.formats.tuner_logs.entries import Entry, LoggedTrial, left_out
from gpumon.formats.tuner_logs.lines import Line, PerWriter
from gpumon.protocol.events import Step
from gpumon.protocol.records import Status

HINTS = (
    r":(?<=\.\d\ds:) {1,24}(?:\d|from )",
    r"\*\*\* \w",
    "BEAM",
    r",(?<=s run,)",
    r",(?<=s step,)",
)
BEAM_KERNEL = "beam"  # tinygrad names a kernel only after its search

_TIME = r"(?P<time>[0-9]{1,12}\.[0-9]{2}|inf) ?(?P<unit>us|ms|s)"  # a space up to 0.10.1
_UNIT_MS = {"us": 1e-3, "ms": 1.0, "s": 1e3}
_START = re.compile(r"0\.00s: {1,24}from {1,4}1 -> {1,4}1 actions")
_CANDIDATE = re.compile(
    r"s: {1,24}(?:\d{1,9} {1,8}\d{1,9} uops [^/]{1,40}/ {0,16})?"  # the middle is BEAM_DEBUG=2's
    + _TIME
    + r"(?: {1,2}run)? {1,24}\d{1,6}/ {0,4}\d{1,6}(?= )"
)
_ROUND = re.compile(r"s: {1,24}" + _TIME + r" {1,2}from {1,4}\d{1,6} -> {1,4}\d{1,6} actions")
_FINAL = re.compile(r"BEAM_SEARCH: final tm= {0,16}" + _TIME + r" ?, applied_opts=")
_BEGIN = re.compile(r"BEAM_SEARCH:$")
_FAILED = re.compile(r"BEAM failed for opts: ")
_TIMEOUT = re.compile(r"\*\*\* BEAM COMPILE TIMEOUT")
_OPT = re.compile(r"Opt\(op=OptOps\.(\w{1,20}), axis=(\w{1,9}), (?:arg|amt)=")
_ERASE = "\x1b[K"
_AXIS = re.compile(r"\x1b\[(\d\d)m {0,4}([^\x1b]{1,200})\x1b\[0m")
# Only its colour tells what an axis is for. The letters are the ones that tinygrad uses elsewhere.
_AXIS_LETTERS = {31: "R", 32: "d", 33: "u", 34: "g", 35: "r", 36: "l", 91: "G", 94: "t", 96: "w"}

_RUN = re.compile(r"\*\*\* (\S{1,16}) {1,12}\d{1,12} ")
_RUN_TIME = re.compile(r" (?:arg {1,3}\d{1,4} )?mem {1,8}[\d.]{1,12} GB tm {1,12}" + _TIME + " ?/")
_NOT_KERNEL = re.compile(r"(?:copy|view|xfer|empty|<?batched|enc/dec|submit|hcq\w{0,20})(?: |$)")
_OTHER_WORK = "line(s) of tinygrad's copies, views and whole graphs, which are no kernels"
_UNREAD = "line(s) of tinygrad's searches in a form that gpumon does not know"
_OF_A_SEARCH = re.compile(r"\d\.\d\ds: .{0,120}(?: actions| \d{1,6}/ {0,4}\d{1,6} )")

_STEP = re.compile(r"(?<![\w.])([0-9]{1,12}):? {1,12}(?=[0-9.]{1,22} m?s (?:run|step),)")
_LABELS = {"ms step": "ms run", "ms data": "ms fetch data", "train loss": "loss"}
_FIELD = re.compile(r"(-?(?:[0-9]{1,60}(?:\.[0-9]{1,20})?(?:e[-+]?[0-9]{1,2})?|nan|inf)) (.+)")
_DEVICE = re.compile(r"ms [A-Z][A-Z0-9:_]{0,20}(?: \* ([0-9]{1,6}))?")


@dataclass
class _Beam:
    shape: dict[str, Any] = field(default_factory=dict)
    best_ms: float = math.inf

    def failure(self, config: dict[str, Any], error: str, status: Status = "failed") -> Entry:
        return LoggedTrial("tinygrad", BEAM_KERNEL, dict(self.shape), config, status, None, error)


class TinygradLines:
    def __init__(self) -> None:
        self._searches: PerWriter[_Beam] = PerWriter()

    def read(self, line: Line) -> list[Entry]:
        if "s run," in line.text or "s step," in line.text:
            return _read_step(line)
        if run := _RUN.search(line.text):
            return _read_run(line.text, run)
        # A candidate's line has no end, so whatever is printed next joins it.
        entries = self._read_search(line)
        if found := _TIMEOUT.search(line.text):
            entries.append(self._search(line, found).failure({}, "Compiling timed out", "timeout"))
        elif line.ended and (found := _FAILED.search(line.text)):
            config = _opts(line.text[found.end() :])
            entries.append(self._search(line, found).failure(config, "The kernel failed to run"))
        return entries

    def _read_search(self, line: Line) -> list[Entry]:
        text = line.text
        if found := _CANDIDATE.search(text):
            if line.ended or line.raw.endswith(_ERASE):
                return self._timed(line, found, {"axes": _axes(line, found)})
        elif found := _START.search(text):
            shape = {"axes": "x".join(text[found.end() :].split())}
            self._searches.put(line.writer(found.start()), _Beam(shape))
        elif found := _BEGIN.search(text.rstrip()):
            self._searches.put(line.writer(found.start()), _Beam())
        # The rest repeat the best so far, which is news only if its own line is missing.
        elif found := _ROUND.search(text):
            if line.ended and _time_ms(found) < self._search(line, found).best_ms:
                return self._timed(line, found, {"axes": _axes(line, found)})
        elif (
            (found := _FINAL.search(text))
            and text.rstrip().endswith("]")
            and _time_ms(found) < self._search(line, found).best_ms
        ):
            return self._timed(line, found, _opts(text[found.end() :]))
        elif line.ended and _OF_A_SEARCH.search(text):
            return [left_out("tinygrad", _UNREAD)]
        return []

    def _search(self, line: Line, found: re.Match[str]) -> _Beam:
        writer = line.writer(found.start())
        if (search := self._searches.get(writer)) is None:
            self._searches.put(writer, search := _Beam())
        return search

    def _timed(self, line: Line, found: re.Match[str], config: dict[str, Any]) -> list[Entry]:
        search, time_ms = self._search(line, found), _time_ms(found)
        search.best_ms = min(search.best_ms, time_ms)
        if math.isinf(time_ms):
            return [search.failure(config, "tinygrad could not time this candidate")]
        shape = dict(search.shape)
        return [LoggedTrial("tinygrad", BEAM_KERNEL, shape, config, "ok", time_ms or None)]


def _time_ms(found: re.Match[str]) -> float:
    return round(float(found["time"]) * _UNIT_MS[found["unit"]], 5)


def _axes(line: Line, found: re.Match[str]) -> str:
    """The axes that follow ``found``, as in ``64 16 u4 R64``."""
    ending = found[0][-7:]  # has no colours, so it marks the same place in the raw line
    after = line.raw.rpartition(ending)[2] if ending in line.raw else line.text[found.end() :]
    after = after.removeprefix(_ERASE).partition(_ERASE)[0]
    lettered = _AXIS.sub(lambda axis: _AXIS_LETTERS.get(int(axis[1]), "") + axis[2], after)
    return " ".join(strip_colours(lettered).split())


def _opts(text: str) -> dict[str, Any]:
    return {"opts": _OPT.sub(r"\1(\2, ", text).strip("[] ")}


def _read_run(text: str, run: re.Match[str]) -> list[Entry]:
    if not (found := _RUN_TIME.search(text, run.end())):
        return []
    kernel, time_ms = " ".join(text[run.end() : found.start()].split()), _time_ms(found)
    if _NOT_KERNEL.match(kernel):
        return [left_out("tinygrad", _OTHER_WORK, is_candidate=False)]
    if not kernel or math.isinf(time_ms):
        return []
    shape = {"device": run[1]}
    return [LoggedTrial("tinygrad", kernel, shape, {}, "ok", time_ms or None, is_candidate=False)]


def _read_step(line: Line) -> list[Entry]:
    if not (found := _STEP.search(line.text)):
        return []
    if not (line.ended or line.text.rstrip().endswith(("GFLOPS", "GOPS", "MFU"))):
        return []
    values: dict[str, float] = {}
    loss = devices = None
    for part in line.text[found.end() :].split(","):
        if not (item := _FIELD.fullmatch(" ".join(part.split()))):
            continue
        value, label = float(item[1]), item[2]
        if label.startswith("s "):
            value, label = round(1000 * value, 6), f"m{label}"
        label = _LABELS.get(label, label)
        if label == "loss":
            loss = value
        elif math.isfinite(value) and 0 <= value < 1e15:
            if device := _DEVICE.fullmatch(label):
                label, devices = "ms device", int(device[1]) if device[1] else None
            # Another process's text may have joined the line after its last field.
            values.setdefault("GFLOPS" if label.startswith("GFLOPS") else label, value)
    if loss is None and "ms run," not in line.text:  # other programs print steps too
        return []
    is_finite = loss is None or math.isfinite(loss)
    used_gb = values.get("GB used")
    step = Step(
        time_s=0,
        step=int(found[1]),
        run_ms=values.get("ms run"),
        python_ms=values.get("ms python"),
        fetch_ms=values.get("ms fetch data"),
        device_ms=values.get("ms device"),
        devices=devices,
        loss=loss if is_finite else None,
        used_bytes=None if used_gb is None or used_gb > 1e9 else round(used_gb * 1e9),
        gflops=values.get("GFLOPS"),
        non_finite=not is_finite,
    )
    return [step]
