"""The order in which candidates are tried. A space is indexed, never built."""

import bisect
import heapq
import itertools
import json
import math
import random
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from gpumon.errors import InputError
from gpumon.search.random import Shuffle
from gpumon.spec import Kernel, Values
from gpumon.worker.channel import MAX_CANDIDATE_BYTES, Json
from gpumon.worker.failures import locate
from gpumon.worker.identity import digest
from gpumon.worker.loader import Spec
from gpumon.worker.names import Names

_COUNT_EXACTLY_UP_TO = 200_000
_ESTIMATE_FROM = 20_000
_SLICE_S = 1.0
_SHORT_AXIS = 16
_MAX_ID = 2**63 - 1


@dataclass(frozen=True)
class Point:
    """A candidate with the spec's own values."""

    kernel: Kernel
    shape: Values
    config: Values


def _size(kernel: Kernel) -> int:
    space = kernel.space
    return len(space) if isinstance(space, list) else math.prod(map(len, space.values()))


def _config(kernel: Kernel, index: int) -> Values:
    if isinstance(kernel.space, list):
        return dict(kernel.space[index])
    chosen = []
    for name, values in reversed(kernel.space.items()):
        index, digit = divmod(index, len(values))
        chosen.append((name, values[digit]))
    return dict(reversed(chosen))


def _places_near(place: int, length: int) -> list[int]:
    """All the others on a short axis. On a long one, steps that double."""
    if length <= _SHORT_AXIS:
        return [each for each in range(length) if each != place]
    steps = (sign << power for power in range(length.bit_length()) for sign in (-1, 1))
    return [place + step for step in steps if 0 <= place + step < length]


def _grid_near(axes: dict[str, Sequence[Any]], config: Values, count: int) -> Iterator[int]:
    """The indexes of a config, of those that differ in one value, and of some that differ more."""
    generator = random.Random(json.dumps(config))
    lengths = [len(values) for values in axes.values()]
    strides = [math.prod(lengths[axis + 1 :]) for axis in range(len(lengths))]
    centre, moves = 0, []
    for (name, values), stride in zip(axes.items(), strides, strict=True):
        value = config.get(name)
        is_known = (isinstance(value, int) or not isinstance(values, range)) and value in values
        place = values.index(value) if is_known else generator.randrange(len(values))
        centre += place * stride
        if others := _places_near(place, len(values)):
            moves.append([(other - place) * stride for other in others])
    singles = list(itertools.chain(*moves))
    for move in (0, *generator.sample(singles, min(len(singles), count // 2))):
        yield centre + move
    for _ in range(8 * count):  # `where` may allow few
        changed = generator.sample(moves, min(len(moves), generator.randint(2, 3)))
        yield centre + sum(map(generator.choice, changed))


def _json_bytes(value: Any) -> int:
    return len(json.dumps(value))


def _require_small(path: str, kernel: Kernel, names: Names) -> None:
    """Each candidate is sent, stored and shown whole, several times over."""
    if _json_bytes([kernel.name, names.described]) <= MAX_CANDIDATE_BYTES:
        return
    shapes, space = names.described
    if isinstance(space, dict):
        space = [{name: max(values, key=_json_bytes) for name, values in space.items()}]
    shape, config = max(shapes, key=_json_bytes), max(space, key=_json_bytes)
    if (size_bytes := _json_bytes([kernel.name, shape, config])) <= MAX_CANDIDATE_BYTES:
        return
    parts = [("the kernel's name", kernel.name)]
    for kind, values in (("shape", shape), ("config", config)):
        parts += [(f"the name of a {kind} value", name) for name in values]
        parts += [(f"the {kind} value {name[:40]!r}", value) for name, value in values.items()]
    what, largest = max(parts, key=lambda part: _json_bytes(part[1]))
    raise InputError(
        f"{path}: a candidate of {kernel.name[:40]} takes {size_bytes:,} bytes, and the limit is "
        f"{MAX_CANDIDATE_BYTES >> 20} MiB. The largest part is {what}, which begins "
        f"{json.dumps(largest)[:40]}. Put a short key in its place, and look the value up by that."
    )


class Search:
    """Maps a position to a candidate.

    With no seed, positions walk each kernel's grid, a shape at a time. With one, they take the
    kernels and shapes in turn, each in a shuffled order, so that any prefix is a fair sample.
    """

    def __init__(self, spec: Spec, seed: int | None) -> None:
        self._path = spec.path
        self._kernels = spec.kernels
        self._names = {kernel.name: Names(kernel) for kernel in spec.kernels}
        for kernel in spec.kernels:
            _require_small(spec.path, kernel, self._names[kernel.name])
        self._groups = [(kernel, shape) for kernel in spec.kernels for shape in kernel.shapes]
        self._sizes = [_size(kernel) for kernel, _ in self._groups]
        self._starts = [0, *itertools.accumulate(self._sizes)]
        self._shuffles = None
        self.end = self._starts[-1]
        if seed is not None:
            self._shuffles = [Shuffle(size, f"{seed}/{n}") for n, size in enumerate(self._sizes)]
            self.end = max(self._sizes) * len(self._sizes)

    def fingerprint(self) -> str:
        described = [[name, names.described] for name, names in self._names.items()]
        return digest(json.dumps(described).encode())

    def point(self, position: int) -> Point | None:
        """The candidate at a position, before ``where``. None where a small grid has run out."""
        if self._shuffles is None:
            return self._in_grid_order(position)
        turn, group = divmod(position, len(self._groups))
        if turn >= self._sizes[group]:
            return None
        return self._in_grid_order(self._starts[group] + self._shuffles[group][turn])

    def batch(
        self, position: int, count: int, skip: Iterable[int] = ()
    ) -> tuple[list[Json], int | None]:
        """Up to ``count`` candidates from ``position``, and where to go on from, if anywhere."""
        end, groups = self.end, len(self._groups)
        if skipped := {each % groups for each in skip}:
            end = groups * max(size * (n not in skipped) for n, size in enumerate(self._sizes))
        positions = (each for each in range(position, end) if each % groups not in skipped)
        return self._allowed(positions, count), next(positions, None)

    def near(self, like: Json, count: int) -> list[Json]:
        """Of the kernel and shape that have its id, those whose configs are most like its own."""
        assert self._shuffles
        group, config = like["id"] % len(self._groups), like["config"]
        kernel = self._groups[group][0]
        space = self._names[kernel.name].described[1]
        indexes: Iterable[int]
        if isinstance(kernel.space, list):
            shared = [sum(each.get(n) == v for n, v in config.items()) for each in space]
            indexes = heapq.nlargest(count, range(len(space)), key=shared.__getitem__)
        else:
            axes = {n: v if isinstance(v, range) else space[n] for n, v in kernel.space.items()}
            indexes = dict.fromkeys(_grid_near(axes, config, count))
        turns = map(self._shuffles[group].place_of, indexes)
        positions = (turn * len(self._groups) + group for turn in turns)
        return self._allowed((each for each in positions if each <= _MAX_ID), count)

    def _allowed(self, positions: Iterable[int], count: int) -> list[Json]:
        """As many as one answer may hold."""
        candidates: list[Json] = []
        deadline, size_bytes = time.monotonic() + _SLICE_S, 0
        for position in positions:
            if (point := self.point(position)) and self._allows(point):
                shape, config = map(self._names[point.kernel.name].of, (point.shape, point.config))
                candidates.append(
                    {"id": position, "kernel": point.kernel.name, "shape": shape, "config": config}
                )
                size_bytes += _json_bytes(candidates[-1])
            is_full = len(candidates) == count or size_bytes > MAX_CANDIDATE_BYTES
            if is_full or time.monotonic() > deadline:
                break
        return candidates

    def count(self) -> tuple[int, bool]:
        """How many candidates pass ``where``, and whether that is exact or an estimate."""
        size = self._starts[-1]
        if not any(kernel.where for kernel in self._kernels):
            return size, True
        order = Shuffle(size, "count")
        deadline = time.monotonic() + 2 * _SLICE_S
        tried = passed = 0
        for tried in range(1, size + 1):
            passed += self._allows(self._in_grid_order(order[tried - 1]))
            is_enough = size > _COUNT_EXACTLY_UP_TO and tried >= _ESTIMATE_FROM and passed >= 100
            if is_enough or time.monotonic() > deadline:
                break
        # That a sample has none does not show that the space has none.
        return max(passed, tried < size) * size // tried, tried == size

    def _in_grid_order(self, index: int) -> Point:
        group = bisect.bisect_right(self._starts, index) - 1
        kernel, shape = self._groups[group]
        return Point(kernel, dict(shape), _config(kernel, index - self._starts[group]))

    def _allows(self, point: Point) -> bool:
        where = point.kernel.where
        try:
            return where is None or bool(where(dict(point.config), dict(point.shape)))
        except (Exception, SystemExit) as error:
            raise InputError(
                f"{locate(error, self._path)} (in the `where` of {point.kernel.name})"
            ) from error
