"""The tables and failures that Inductor prints under max-autotune.

AUTOTUNE bmm(4x100x64, 4x64x300)
strides: [6400, 64, 1], [19200, 300, 1]
dtypes: torch.bfloat16, torch.bfloat16
  bmm 0.0080 ms 100.0%
  triton_bmm_7 0.0100 ms 80.0% BLOCK_K=32, num_warps=8
SubProcess AUTOTUNE benchmarking takes 2.5000 seconds and 9.1000 seconds precompiling for 18 choices
"""

import re
from dataclasses import dataclass
from typing import Any

from gpumon.formats.tuner_logs.entries import UNKNOWN_KERNEL, Entry, LoggedTrial, left_out
from gpumon.formats.tuner_logs.lines import Line, PerWriter
from gpumon.formats.tuner_logs.values import MAX_ERROR, parse_config, status_of
from gpumon.protocol.records import Status

HINTS = (
    "AUTOTUNE ",
    r": (?<=strides: )",
    r": (?<=dtypes: )",
    r"\.\d{4} {0,4}m?s {1,4}[\d<ni]",
    r"f(?<= inf) ?m?s ",
    "g autotuning:",
    "k choice ",
    "g choice ",
)
MAX_WAIT_LINES = 200  # for the reason of a failure, while other ranks write

_HEADER = re.compile(r"AUTOTUNE ([^\s(]{1,300})\(([^()]{0,2000})\)")
_FOOTER = re.compile(r"AUTOTUNE (?:benchmarking )?takes ")
_COUNT = re.compile(r" for ([0-9]{1,9}) choices")
_UNLISTED = (
    "slower choice(s) that Inductor counts but does not print. To see them all, set "
    "TORCHINDUCTOR_AUTOTUNE_NUM_CHOICES_DISPLAYED=all"
)
_DETAIL = re.compile(r"(strides(?=: \[)|dtypes(?=: torch)): ")
# Early versions label the milliseconds "s".
_ROW = re.compile(
    r" ([0-9]{1,12}\.[0-9]{4}|inf) {0,4}m?s {1,4}"
    r"(?:([0-9]{1,6}\.[0-9]|nan|inf)%|<DIVIDED BY ZERO ERROR>)"
)
_CHOICE = re.compile(r"[\w.]{1,300}")  # matched backwards, from the time
_KNOWN_CHOICE = re.compile(r"triton_|cpp_|cutlass_|cuda_|_mkl|convolution|\w{0,20}mm(?:_|$)")
_WHOLE_SETTINGS = re.compile(r"num_warps=(?:2|4|8|16|32)$")
_ERROR = re.compile(r"(?:Runtime|CUDA compilation) error during autotuning:")
_DROPPED: tuple[tuple[re.Pattern[str], Status, str], ...] = (
    (re.compile(r"Timed out benchmarking choice '(?!\{)"), "timeout", "The benchmark timed out"),
    (re.compile(r"Failed to benchmark choice (?!'\{)"), "failed", "The benchmark failed"),
    (re.compile(r"Marking choice as failed due to timeout: "), "timeout", "Compiling timed out"),
    (re.compile(r" for benchmark choice (?=\w{1,80}\()"), "failed", "Compiling failed"),
)
_TEMPLATE = re.compile(r"TritonTemplateCaller\([^,]{0,1000}, ")
_NO_DIGITS = str.maketrans("123456789", "0" * 9)


@dataclass
class _Choices:
    kernel: str
    shape: dict[str, Any]
    rows: int = 0


class InductorLines:
    def __init__(self) -> None:
        self._tables: PerWriter[_Choices] = PerWriter()
        self._error_prefixes: PerWriter[str] = PerWriter()
        self._open_errors = 0
        self._wait_lines = 0
        # Of the last failure. Its reason may itself name a GPU or a process.
        self._prefix_length = 0

    @property
    def wants_every_line(self) -> bool:
        """The reason for a failure is on a line of its own, which may say anything."""
        return self._open_errors > 0

    def read(self, line: Line) -> list[Entry]:
        text = line.text.rstrip()
        if found := _ROW.search(text):
            return self._read_row(line, found)
        if found := _HEADER.search(text):
            self._tables.put(line.writer(found.start()), _Choices(found[1], {"inputs": found[2]}))
        elif found := _FOOTER.search(text):
            table, count = self._tables.pop(line.writer(found.start())), _COUNT.search(text)
            if table and count and int(count[1]) > table.rows:
                return [left_out("inductor", _UNLISTED, int(count[1]) - table.rows)]
        elif found := _DETAIL.search(text):
            table = self._tables.get(line.writer(found.start()))
            if table and not table.rows:
                table.shape[found[1]] = text[found.end() :].replace("torch.", "")
        elif line.ended:
            return self._read_failure(line, text)
        return []

    def _read_row(self, line: Line, row: re.Match[str]) -> list[Entry]:
        before, settings = line.text[: row.start()].rstrip(), line.text[row.end() :].strip()
        if not (name := _CHOICE.match(before[::-1])):
            return []
        if settings and not (line.ended or _WHOLE_SETTINGS.search(settings)):
            return []
        choice = name[0][::-1]
        table = self._tables.get(line.writer(row.start() - len(choice)))
        if table is None:
            # Profilers print rows like these too, so only the name can vouch for this one.
            if not _KNOWN_CHOICE.match(choice):
                return []
            table = _Choices(UNKNOWN_KERNEL, {})
        table.rows += 1
        shape, config = dict(table.shape), {"choice": choice, **parse_config(settings, "=")}
        if row[1] == "inf":
            error = "Inductor could not time this choice"
            return [LoggedTrial("inductor", table.kernel, shape, config, "failed", None, error)]
        return [LoggedTrial("inductor", table.kernel, shape, config, "ok", float(row[1]) or None)]

    def _read_failure(self, line: Line, text: str) -> list[Entry]:
        if found := _ERROR.search(text):
            if reason := text[found.end() :].strip():
                return [_failure(status_of(reason), reason, {})]
            self._error_prefixes.put(line.writer(found.start()), text[: found.start()])
            self._open_errors += 1
            self._wait_lines, self._prefix_length = MAX_WAIT_LINES, found.start()
            return []
        for pattern, status, error in _DROPPED:
            if found := pattern.search(text):
                return [_dropped_choice(text, found, status, error)]
        return self._read_reason(line) if self._open_errors else []

    def _read_reason(self, line: Line) -> list[Entry]:
        self._wait_lines -= 1
        if self._wait_lines < 0:
            self._open_errors, self._error_prefixes = 0, PerWriter()
            return []
        writer = line.writer(self._prefix_length)
        if (prefix := self._error_prefixes.get(writer)) is None:
            return []
        start = line.text[: len(prefix)].translate(_NO_DIGITS).rstrip()
        is_prefixed = start == prefix.translate(_NO_DIGITS).rstrip()
        if not (reason := line.text[len(prefix) if is_prefixed else 0 :].strip()):
            return []
        self._error_prefixes.pop(writer)
        self._open_errors -= 1
        return [_failure(status_of(reason), reason, {})]


def _dropped_choice(text: str, found: re.Match[str], status: Status, error: str) -> LoggedTrial:
    config = {}
    if template := _TEMPLATE.search(text, found.end()):
        config = parse_config(text[template.end() :].rpartition(")")[0], "=")
    if reason := text[: found.start()].partition("Exception ")[2]:
        status, error = status_of(reason), reason
    return _failure(status, error, config)


def _failure(status: Status, error: str, config: dict[str, Any]) -> LoggedTrial:
    """Failures come before the table that names their kernel."""
    return LoggedTrial("inductor", UNKNOWN_KERNEL, {}, config, status, None, error[:MAX_ERROR])
