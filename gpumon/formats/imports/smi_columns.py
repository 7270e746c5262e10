"""The columns of nvidia-smi's tables, by their many names, or by their cells if they have none."""

import functools
import itertools
import re

from gpumon.errors import InputError
from gpumon.formats.dates import to_stamp
from gpumon.formats.imports.headers import SPACES, TableHeader
from gpumon.formats.imports.reading import Reading
from gpumon.formats.imports.rows import STAMP, Cells, Rows
from gpumon.formats.imports.times import RowTimes

# Those of dmon and pmon, of --query-compute-apps, and the short ones of a query.
_OTHER_NAMES = {
    "index": "gpu",
    "name": "gpu_name",
    "uuid": "gpu_uuid",
    "serial": "gpu_serial",
    "pci.bus_id": "gpu_bus_id",
    "process_name": "command",
    "memory.used": "fb used_memory used_gpu_memory",
    "utilization.gpu": "sm",
    "temperature.gpu": "gtemp temp",
    "power.draw": "pwr",
    "clocks.current.sm": "pclk clocks.sm",
    "clocks.current.graphics": "clocks.gr",
    "clocks.current.memory": "mclk clocks.mem",
}
_FIELDS = {name: field for field, names in _OTHER_NAMES.items() for name in names.split()}
without_unit = functools.partial(re.compile(r"\s?(?:mib|%|w|mhz)$", re.IGNORECASE).sub, "")
_UNKNOWN = re.compile(r"\[[^\]]*\]|ERR!|N/A|-|")  # also [Not Supported] and [GPU is lost]
_SIZE = re.compile(r'(?:^|[,;\t])[ "]*\d+\sMiB[ "]*(?:[,;\t]|$)')
# Of each, the first column whose cells fit has that name.
_SHAPES = {
    "timestamp": r"1\d{9}(?:\.\d+)?",
    "uuid": "GPU-[0-9a-f-]+",
    "pci.bus_id": r"[0-9A-F]{4,8}:\w\w:\w\w\.\d",
    "index": "1?[0-9]",
    "utilization.gpu": r"\d+ %",
    "power.draw": r"[\d.]+ W",
    "pid": r"[1-9]\d{2,6}",
    "name": "(?!P[0-9]+$|Enabled|Disabled|Default|Active|Not Active)[A-Za-z/.].*",
}
_SAMPLED_ROWS = 50_000
_FIT = 0.75  # a few rows may be damaged
_NAME_THEM = "Add a first line that names the columns, such as: timestamp, index, memory.used"


@functools.lru_cache(maxsize=1024)
def field_of(name: str) -> str:
    """Drivers before 535 said "throttle" for "event"."""
    name = re.sub(r"^clocks_(?:event|throttle)_", "", name.partition("[")[0].strip("_"))
    return _FIELDS.get(name, name)


def fields_of(row: Cells) -> Cells:
    return {field_of(name): "" if _UNKNOWN.fullmatch(cell) else cell for name, cell in row.items()}


def reading_times(rows: Rows, reading: Reading) -> RowTimes | None:
    times = RowTimes(rows, reading)
    if times.names not in ([], ["date"]):
        return times
    if rows.follow_stamps():
        reading.note("there is no timestamp column, so each row has the time of the date above it.")
        times.names = [STAMP]
        return times
    reading.note(
        "there is no timestamp column, so each reading counts as a second. Times and rates are "
        "right only if that was the interval."
    )
    return None


def guess_header(reading: Reading) -> None:
    """Gives one to what was recorded with `noheader`, if its cells have their units."""
    lines = [each for each in reading.headers if _SIZE.search(each.text)]
    if 3 * len(lines) <= len(reading.headers):
        return
    delimiter = "," if lines[0].delimiter == SPACES else lines[0].delimiter
    header = TableHeader(lines[0].line - 1, lines[0].text, delimiter)
    above = (each.text for each in reading.headers if each.line <= header.line)
    if any("memory" in t or t.count(delimiter) >= max(1, len(header.titles) - 1) for t in above):
        return
    table = itertools.islice(Rows(header, reading).scan(), _SAMPLED_ROWS)
    whole = [row for row in table if len(row) == len(header.titles) and _SIZE.search(",".join(row))]
    columns = [[c for c in each if not _UNKNOWN.fullmatch(c)] for each in zip(*whole, strict=True)]

    def fitting(shape: str) -> dict[int, list[str]]:
        fitted = (list(filter(re.compile(shape).fullmatch, column)) for column in columns)
        return {at: own for at, own in enumerate(fitted) if len(own) > _FIT * len(columns[at])}

    names = {at: name for name, shape in _SHAPES.items() for at in list(fitting(shape))[:1]}
    names |= {at: "timestamp" for at, column in enumerate(columns) if to_stamp("".join(column[:1]))}
    sizes = {at: [int(cell[:-4]) for cell in own] for at, own in fitting(r"\d{1,9}\sMiB").items()}
    if len(sizes) > 1:
        total = max(sizes, key=lambda at: min(sizes[at]))
        variety = {at: len(set(each)) for at, each in sizes.items()}
        if variety[total] == 1 or 2 * variety[total] < max(variety.values()):  # cards may differ
            names[total] = "memory.total"
            del sizes[total]
    # What is used and what is free look alike, unless the log begins with an idle, empty card.
    firsts = sorted((each[0], at) for at, each in sizes.items() if len(set(each)) > 1)
    firsts = firsts or sorted((each[0], at) for at, each in sizes.items())
    is_busy = any(re.fullmatch(r"[1-9]\d+ %", cell) for row in whole[:1] for cell in row)
    if not firsts or (len(firsts) > 1 and (is_busy or 10 * firsts[0][0] > firsts[-1][0])):
        cause = "is nvidia-smi's CSV without its header, and does not show which size is used."
        raise InputError(f"{reading.path} {cause} {_NAME_THEM}")
    names[firsts[0][1]] = "memory.used"
    if not {"memory.total", "utilization.gpu", "power.draw"}.isdisjoint(names.values()):
        names = {at: name for at, name in names.items() if name != "pid"}
    titles = [names.get(at, f"unused{at + 1}") for at in range(len(columns))]
    reading.note(f"there is no header, so the columns are guessed: {', '.join(titles)}.")
    reading.headers.insert(0, TableHeader(header.line, delimiter.join(titles), delimiter))
