"""An output of any size in a few hundred bytes, by which workers' outputs can be compared.

Each array is cut into blocks, and each block becomes its norm and one sum with scrambled weights.
An error anywhere in the block moves that sum by about the error's own norm.
"""

import base64
import contextlib
import hashlib
import itertools
import json
import math
import struct
import sys
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from gpumon.worker.compare import CHUNK, is_array, is_tensor, opened, rounding_of
from gpumon.worker.rounding import FLOAT32

_BLOCKS = 32
_MAX_ARRAYS = 128
_MAX_DEPTH, _MAX_ITEMS = 6, 10_000
_PIECE = 65_521
"""Values summed at a time. It is prime, so that no tile's twin has the same weights."""
_TWIST = 0.7548776662
_OF_BIAS = 0.7
_WHOLE_TOLERANCE = 1e-12

Parts = dict[str, Any]
"""An output's arrays, numbers, texts and flat lists, by where they are in it."""
NOTHING: Parts = {"nothing": "None"}
"""Of a ``run`` that returns None or an empty array. Those that do so agree on nothing."""


def parts_of(output: Any, where: str = "output", depth: int = 0) -> Parts:
    """Anything that cannot be compared, such as the kernel that a launch returns, is left out."""
    output = opened(output)
    if not depth and (output is None or _is_empty(output)):
        return NOTHING
    if isinstance(output, list | tuple) and output and set(map(type, output)) <= {int, float, str}:
        return {where: list(output)}
    if isinstance(output, Mapping | list | tuple):
        if depth >= _MAX_DEPTH or len(output) > _MAX_ITEMS:
            return {}
        pairs = output.items() if isinstance(output, Mapping) else enumerate(output)
        inner = (parts_of(item, f"{where}[{key!r}]", depth + 1) for key, item in pairs)
        return {place: part for parts in inner for place, part in parts.items()}
    if is_tensor(output):
        is_exotic = output.is_quantized or output.is_nested or output.is_meta
        is_plain = str(output.layout) == "torch.strided" and not is_exotic
        return {where: output} if is_plain and output.numel() else {}
    if is_array(output):
        return {where: output} if output.dtype.kind in "biufc" and output.size else {}
    is_known = isinstance(output, int | float | complex | str | bytes | bytearray)
    return {where: output} if is_known else {}


def _is_empty(output: Any) -> bool:
    if is_tensor(output):
        return not output.numel()
    return not output.size if is_array(output) else isinstance(output, list | tuple) and not output


def form_of(parts: Parts) -> str:
    """Outputs of different forms cannot be compared value by value."""
    sizes = (
        (
            place,
            len(part)
            if isinstance(part, bytes | bytearray | list)
            else (*getattr(part, "shape", ()),),
        )
        for place, part in parts.items()
    )
    return _digest(sorted(sizes, key=lambda each: each[0]))


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:12]


@dataclass(frozen=True)
class Sketch:
    form: str
    exact: str
    """A digest of its whole numbers and texts, and of how many values are not finite."""
    is_rewritten: bool
    """False if a second call left a spoiled output spoiled, so that the first may be stale."""
    blocks: bytes
    """Each one's sum, norm and tolerance, as doubles."""

    def matches(self, other: "Sketch") -> bool:
        """Whether the two differ by no more than a little rounding."""
        return (
            self._is_like(other)
            and self.is_rewritten == other.is_rewritten
            and all(gap <= tolerance for gap, tolerance in self._gaps(other))
        )

    def distance(self, other: "Sketch") -> float:
        """About the error of a block, in shares of its norm."""
        if not self._is_like(other):
            return math.inf
        gaps = [gap for gap, _ in self._gaps(other)]
        return sum(gaps) / max(1, len(gaps))

    def _is_like(self, other: "Sketch") -> bool:
        mine, theirs = ((each.form, each.exact, len(each.blocks)) for each in (self, other))
        return mine == theirs

    def _gaps(self, other: "Sketch") -> Iterator[tuple[float, float]]:
        blocks = (struct.iter_unpack("<3d", each.blocks) for each in (self, other))
        for (total, norm, tolerance), theirs in zip(*blocks, strict=True):
            gap = max(abs(total - theirs[0]), abs(norm - theirs[1]))
            yield gap and gap / max(norm, theirs[1], 1e-300), max(tolerance, theirs[2])

    def text(self) -> str:
        blocks = base64.b64encode(self.blocks).decode()
        return json.dumps([self.form, self.exact, self.is_rewritten, blocks])

    @classmethod
    def from_text(cls, text: str | None) -> "Sketch | None":
        with contextlib.suppress(ValueError, TypeError):
            form, exact, is_rewritten, encoded = json.loads(text or "")
            blocks = base64.b64decode(encoded)
            if not len(blocks) % struct.calcsize("<3d"):
                return cls(str(form), str(exact), bool(is_rewritten), blocks)
        return None


def sketch_of(parts: Parts, is_rewritten: bool = True) -> Sketch | None:
    values = [parts[place] for place in sorted(parts)]
    arrays = [each for each in values if is_tensor(each) or is_array(each)]
    if not parts or len(arrays) > _MAX_ARRAYS:
        return None
    others = (each for each in values if not (is_tensor(each) or is_array(each)))
    plain = [item for each in others for item in (each if isinstance(each, list) else [each])]
    reals = [x for z in plain if isinstance(z, float | complex) for x in _real_parts(z)]
    exact: list[object] = [
        hex(each) if isinstance(each, int) else _shortened(each)
        for each in plain
        if not isinstance(each, float | complex)
    ]
    exact += [str(each) for each in reals if not math.isfinite(each)]
    count, blocks = max(1, _BLOCKS // (len(arrays) + bool(reals) or 1)), []
    for span in _spans(len(reals), count):
        finite = [each if math.isfinite(each) else 0 for each in reals[span]]
        total = sum(each * math.cos(n * n * _TWIST) for n, each in enumerate(finite))
        blocks += [total, math.hypot(*finite), _OF_BIAS * FLOAT32.bias]
    for array in arrays:
        rounding = rounding_of(array)
        for total, norm, not_finite in _blocks_of(array, count):
            blocks += [total, norm, _OF_BIAS * rounding.bias if rounding else _WHOLE_TOLERANCE]
            exact.append(not_finite)
    packed = struct.pack(f"<{len(blocks)}d", *blocks)
    return Sketch(form_of(parts), _digest(exact), is_rewritten, packed)


def _shortened(text: str | bytes | bytearray) -> int:
    return zlib.crc32(text.encode(errors="replace") if isinstance(text, str) else text)


def _real_parts(number: complex) -> tuple[float, ...]:
    return (number,) if isinstance(number, float) else (number.real, number.imag)


def _spans(size: int, count: int) -> list[slice]:
    edges = sorted({size * index // count for index in range(count + 1)})
    return [slice(*pair) for pair in itertools.pairwise(edges)]


def _blocks_of(array: Any, count: int) -> Iterator[tuple[float, float, int]]:
    """Each one's sum, its norm, and how many of its values are not finite."""
    is_torch = is_tensor(array)
    library = sys.modules["torch" if is_torch else "numpy"]
    flat = (array.detach() if is_torch else library.asarray(array)).reshape(-1)
    if is_torch and len(flat) <= CHUNK:  # quicker than some hundred launches on a GPU
        flat = flat.cpu()
    wide = library.complex128 if "complex" in str(flat.dtype) else library.float64
    place = {"device": flat.device} if is_torch else {}
    steps = library.arange(min(_PIECE, len(flat) // count + 1), dtype=library.float64, **place)
    weights = library.cos(steps * steps * _TWIST)
    for span in _spans(len(flat), count):
        total, squares, not_finite = 0, 0, 0
        with contextlib.nullcontext() if is_torch else library.errstate(all="ignore"):
            for start in range(span.start, span.stop, _PIECE):
                piece = flat[start : min(span.stop, start + _PIECE)]
                piece = piece.to(wide) if is_torch else piece.astype(wide)
                is_finite = library.isfinite(piece)
                piece = library.where(is_finite, piece, 0)
                total += (piece * weights[: len(piece)]).sum()
                squares += (abs(piece) ** 2).sum()
                not_finite += (~is_finite).sum()
        both = complex(total)
        yield both.real + both.imag, math.sqrt(abs(float(squares))), int(not_finite)
