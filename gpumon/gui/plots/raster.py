"""Drawing lines, areas or dots straight into an image. A frame costs the same however noisy."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PySide6.QtCore import QRect
from PySide6.QtGui import QColor, QImage, QPainter

from gpumon.gui.plots.plot_items import FillsView
from gpumon.gui.plots.reduce import Floats

_Pixels = NDArray[np.uint32]
_LINES_AT_ONCE = 32
_DOT_SIZES = ((200, 6.6), (1500, 4.6), (6000, 3.6), (np.inf, 2.4))
"""In pixels, by how many dots there are."""


@functools.lru_cache(256)
def _rgba(colour: str) -> int:
    return QColor(colour).rgba()


def _palette(colours: Sequence[str]) -> _Pixels:
    return np.array([*map(_rgba, colours)], np.uint32)


def line_pixels(tops: Floats, bottoms: Floats, colours: Sequence[str], height: int) -> _Pixels:
    """Each line fills each column from its top row to its bottom one. The first is in front.

    A line has one bit, which is flipped at both ends of each span and carried down the column.
    """
    width, palette = tops.shape[1], _palette(colours)
    unseen = ~((bottoms >= 0) & (tops < height))
    ends = [np.where(unseen, height, np.clip(y, 0, height)) for y in (tops, bottoms + 1)]
    cells = np.concatenate([y.astype(np.int32) * width + np.arange(width) for y in ends], axis=1)
    pixels = np.zeros((height, width), np.uint32)
    for first in reversed(range(0, len(tops), _LINES_AT_ONCE)):
        chosen = slice(first, first + _LINES_AT_ONCE)
        top = int(ends[0][chosen].min())  # many workers lie low, under their total
        bits = np.zeros((height + 1 - top, width), np.uint32)
        for place, flips in enumerate(cells[chosen] - top * width):
            bits.ravel()[flips] ^= np.uint32(1 << place)
        for row in range(1, len(bits) - 1):  # faster than accumulating down the columns
            bits[row] ^= bits[row - 1]
        covered = (bits[:-1].ravel() != 0).nonzero()[0]
        lines = bits.ravel()[covered]
        lowest = (lines & (~lines + np.uint32(1))).astype(np.float32)
        pixels[top:].ravel()[covered] = palette[chosen][(lowest.view(np.int32) >> 23) - 127]
    return pixels


def area_pixels(shares: Floats, colours: Sequence[str], height: int) -> _Pixels:
    """Each area fills its share of each column, from the bottom. The first is in front."""
    width = shares.shape[1]
    tops = np.ceil(np.maximum.accumulate(np.nan_to_num(shares).clip(0, 1)) * height)
    lengths = np.diff(tops, axis=0, prepend=0, append=height).astype(np.intp)
    inks = np.tile(np.append(_palette(colours), np.uint32(0)), width)
    return np.ascontiguousarray(np.repeat(inks, lengths.T.ravel()).reshape(width, height).T[::-1])


def image_of(pixels: _Pixels) -> QImage:
    """It only borrows them."""
    height, width = pixels.shape
    return QImage(pixels.data, width, height, QImage.Format.Format_ARGB32_Premultiplied)


class _Raster(FillsView):
    def __init__(self) -> None:
        super().__init__()
        self._image: tuple[object, QImage, _Pixels] | None = None

    def _pixels(self, width: int, height: int, ratio: float) -> _Pixels:
        raise NotImplementedError

    def _changed(self, is_shown: bool) -> None:
        self._image = None
        self.setVisible(is_shown)
        self.update()

    def _rows(self, values: Floats, height: int) -> Floats:
        view = self.boundingRect()
        return np.floor((view.bottom() - values) * (height / view.height()))

    def paint(self, painter: QPainter, *_: Any) -> None:
        area: QRect = painter.transform().mapRect(self.boundingRect()).toRect()
        ratio = painter.device().devicePixelRatioF()
        key = (area, ratio, self.boundingRect())
        if area.isEmpty():
            return
        if self._image is None or self._image[0] != key:
            pixels = self._pixels(round(area.width() * ratio), round(area.height() * ratio), ratio)
            self._image = key, image_of(pixels), pixels
        painter.resetTransform()
        painter.drawImage(area, self._image[1])


class LineRaster(_Raster):
    def __init__(self) -> None:
        super().__init__()
        self.lows = self.highs = np.empty((0, 0))
        self._colours: Sequence[str] = ()

    def set_lines(self, spans: Sequence[tuple[Floats, Floats]], colours: Sequence[str]) -> None:
        """For each line, its least and greatest value in each column of the view."""
        if spans:
            self.lows, self.highs = (np.array(each) for each in zip(*spans, strict=True))
            self._colours = colours
        self._changed(bool(spans))

    def _pixels(self, width: int, height: int, ratio: float) -> _Pixels:
        tops, bottoms = self._rows(self.highs, height), self._rows(self.lows, height)
        return line_pixels(tops, bottoms + round(ratio) - 1, self._colours, height)


class AreaRaster(_Raster):
    def __init__(self) -> None:
        super().__init__()
        self.tops = np.empty((0, 0))
        self._colours: Sequence[str] = ()

    def set_areas(self, tops: Sequence[Floats], colours: Sequence[str]) -> None:
        """For each area, how high it reaches in each column of the view."""
        self.tops, self._colours = np.array(tops), colours
        self._changed(bool(len(tops)))

    def _pixels(self, width: int, height: int, ratio: float) -> _Pixels:
        return area_pixels(self.tops / self.boundingRect().height(), self._colours, height)


@functools.cache
def _disc(diameter: float, is_soft: bool) -> list[tuple[NDArray[np.intp], float]]:
    """A dot's pixels, and how far it covers them: first its rim, and then its middle."""
    offsets = np.arange(size := round(diameter)) - (size - 1) / 2
    beyond = np.hypot(*np.meshgrid(offsets, offsets)) - diameter / 2
    if not is_soft:
        return [(np.argwhere(beyond <= (size - diameter) / 2), 1)]
    return [(np.argwhere((beyond > -0.5) & (beyond < 0.1)), 0.45), (np.argwhere(beyond <= -0.5), 1)]


class DotRaster(_Raster):
    def __init__(self) -> None:
        super().__init__()
        self.dots = np.empty((3, 0))
        """Their times, heights and kinds."""
        self._look: tuple[float, Sequence[str]] = (0, ())

    def set_dots(
        self, times_s: Floats, heights: Floats, kinds: Floats, colours: Sequence[str]
    ) -> None:
        old, self.dots, self._image = self.dots, np.array((times_s, heights, kinds)), None
        look = next(px for most, px in _DOT_SIZES if len(times_s) <= most), colours
        if look == self._look and len(times_s):
            self.repaint_changes(old, self.dots)
        else:
            self._look = look if len(times_s) else (0, ())
            self._changed(bool(len(times_s)))

    def _pixels(self, width: int, height: int, ratio: float) -> _Pixels:
        view, (times_s, heights, kinds), (size_px, colours) = self._bounds, self.dots, self._look
        size = round(ratio * size_px)
        columns = (times_s - view.left()) * (width / view.width()) - size // 2
        rows = self._rows(heights, height) - size // 2
        cells = rows.clip(0, height - size).astype(np.intp) * width
        cells += columns.clip(0, width - size).astype(np.intp)
        pixels, places = np.zeros((height, width), np.uint32), kinds.astype(np.intp) % len(colours)
        for part, cover in (
            _disc(ratio * size_px, size_px > 4) if min(width, height) >= size else ()
        ):
            inks = (_palette(colours).view(np.uint8) * cover).astype(np.uint8).view(np.uint32)
            pixels.ravel()[np.add.outer(cells, part @ (width, 1))] = inks[places, None]
        return pixels
