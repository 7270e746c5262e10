"""A run's state as bytes, so that it can be stored or sent in place of the events that made it."""

import base64
import sys
import zlib
from array import array
from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Any, TypeVar

import msgspec

from gpumon.protocol.events import (
    Began,
    GpusFound,
    Notice,
    Output,
    Planned,
    StateChanged,
    Step,
    Trial,
)
from gpumon.protocol.limits import Limits
from gpumon.protocol.records import Gpu, Request, Verdict
from gpumon.state.causes import Causes
from gpumon.state.dots import Dots, Staircase
from gpumon.state.findings import Finding, Findings
from gpumon.state.parts import Part
from gpumon.state.present import ProcessState
from gpumon.state.progress import WorkClock
from gpumon.state.run import RunState
from gpumon.state.series import Numbers, Series, SeriesSet
from gpumon.state.winners import Group, Groups

VERSION = 1
"""Stored runs hold states, so give a new field a default. Raising this has them replayed whole."""
_MAX_UNPACKED_BYTES = 512 << 20
_WIDTH = array("d").itemsize

_Packed = TypeVar("_Packed")


class PackedState(msgspec.Struct):
    """Each field is the attribute of ``RunState`` with its name, in plain containers."""

    request: Request
    status: StateChanged
    time_s: float
    began: Began | None
    plan: Planned | None
    limits: Limits
    allowed_workers: int | None
    done: int
    gpus: dict[str, Gpu]
    gpus_found: GpusFound | None
    gpu_figures: dict[str, dict[str, int | float | None]]
    host_figures: dict[str, int | float | None]
    total_bytes: int | None
    job_swap_bytes: int | float | None
    clock: WorkClock
    processes: dict[str, ProcessState]
    caps: Series
    host: dict[str, Series]
    peak_total_bytes: int | None
    peak_swap_bytes: int | float | None
    gpu_memory: dict[str, Series]
    job_gpu_memory: dict[str, Series]
    bands: dict[str, dict[str, Series]]
    bucket_s: float
    thinned_until_s: float
    trials: list[Trial]
    trial_starts_s: Numbers
    failures: list[tuple[int, Trial]]
    compiled: list[tuple[int, Trial]]
    compiled_count: int
    kernels: dict[str, int]
    dots: Dots
    best_so_far: dict[str, Staircase]
    counted_causes: Causes
    causes_counted: int
    segment_began: tuple[float, int] | None
    statuses: dict[str, int]
    groups: dict[str, Group]
    findings: list[Finding]
    verdicts: list[tuple[tuple[str, str], Verdict]]
    steps: list[Step]
    exit_code: int | None
    notices: list[Notice]
    outputs: list[tuple[str, Output]]
    output_count: int
    starts: list[Began] = []
    first_device: str | None = None
    parts: list[Part] = []
    first_model: str | None = None

    @classmethod
    def of(cls, state: RunState) -> "PackedState":
        plain: dict[str, Any] = {
            "findings": list(state.findings.values()),
            "verdicts": list(state.verdicts.items()),
            "outputs": list(state.outputs),
        }
        return cls(**{name: getattr(state, name) for name in cls.__struct_fields__} | plain)

    def state(self) -> RunState:
        state = RunState(self.request)
        state.outputs.extend(self.outputs)
        bands = {name: SeriesSet(each) for name, each in self.bands.items()}
        vars(state).update(
            msgspec.structs.asdict(self),
            alive={source: each for source, each in self.processes.items() if each.alive},
            host=SeriesSet(self.host),
            gpu_memory=SeriesSet(self.gpu_memory),
            job_gpu_memory=SeriesSet(self.job_gpu_memory),
            bands=defaultdict(SeriesSet, bands),
            statuses=Counter(self.statuses),
            groups=Groups(self.groups),
            findings=Findings((each.key, each) for each in self.findings),
            verdicts=dict(self.verdicts),
            outputs=state.outputs,
        )
        series = (one for each in state.series_sets().values() for one in each.values())
        columns = [(each.times_s, each.values) for each in (state.caps, *series)]
        for group in (*columns, state.dots.columns, (state.trials, state.trial_starts_s)):
            if len(set(map(len, group))) > 1:
                raise ValueError("its columns differ in length")
        return state


@dataclass
class Closeup:
    """A stretch of a long run, in finer detail than its state keeps."""

    start_s: float
    end_s: float
    bucket_s: float
    """0 where every sample is there."""
    series: dict[str, dict[str, Series]]
    """As in ``RunState.series_sets``."""
    dots: Dots


def _encode_numbers(values: Numbers) -> str:
    """Like bytes of each number go together, and then pack far smaller."""
    raw = values.tobytes()
    planes = [raw[offset::_WIDTH] for offset in range(_WIDTH)]
    ordered = planes if sys.byteorder == "little" else planes[::-1]
    return base64.b64encode(zlib.compress(b"".join(ordered), 1)).decode()


def _decode_numbers(kind: type, text: Any) -> Numbers:
    planes = _inflate(base64.b64decode(text))
    raw, count = bytearray(len(planes)), len(planes) // _WIDTH
    for offset in range(_WIDTH):
        raw[offset::_WIDTH] = planes[offset * count : (offset + 1) * count]
    values = array("d", raw)
    if sys.byteorder != "little":
        values.byteswap()
    return values


def _inflate(packed: bytes) -> bytes:
    inflater = zlib.decompressobj()
    content = inflater.decompress(packed, _MAX_UNPACKED_BYTES)
    if not inflater.eof:
        raise ValueError("it is cut short, or too large")
    return content


def pack(value: object) -> bytes:
    """For a ``PackedState``, a ``Closeup``, or anything made of them."""
    return bytes([VERSION]) + zlib.compress(msgspec.json.encode(value, enc_hook=_encode_numbers), 2)


def unpack(packed: bytes, kind: type[_Packed]) -> _Packed:
    """Raises ValueError for bytes that are damaged, or of another release."""
    if packed[:1] != bytes([VERSION]):
        raise ValueError("it was packed by another release")
    try:
        return msgspec.json.decode(_inflate(packed[1:]), type=kind, dec_hook=_decode_numbers)
    except (zlib.error, msgspec.DecodeError, RecursionError) as error:
        raise ValueError(str(error)) from None
