"""PNG files, with or without a display."""

import os
import sys

from PySide6.QtCore import QBuffer, QByteArray, QIODevice
from PySide6.QtGui import QFontDatabase, QGuiApplication, QImage, QPainter
from PySide6.QtSvg import QSvgRenderer

from gpumon.errors import GpumonError

_SCALE = 2


def png_of(image: QImage) -> bytes:
    buffer = QBuffer()
    buffer.open(QIODevice.OpenModeFlag.WriteOnly)
    image.save(buffer, "PNG")  # type: ignore[call-overload]
    return bytes(buffer.data().data())


def svg_to_png(svg: str) -> bytes:
    if QGuiApplication.instance() is None:
        # Elsewhere the native platform needs no display, and the offscreen one has no fonts.
        platform = ["-platform", "offscreen"] if sys.platform == "linux" else []
        os.environ.pop("QT_QPA_PLATFORMTHEME", None)  # GTK's would open the display
        QGuiApplication(["gpumon", *platform])
    if not QFontDatabase.families():
        raise GpumonError("A .png needs a font, and this machine has none. Export .html instead.")
    renderer = QSvgRenderer(QByteArray(svg.encode()))
    if not renderer.isValid():
        raise GpumonError("The plots could not be drawn. Export .html instead.")
    image = QImage(renderer.defaultSize() * _SCALE, QImage.Format.Format_RGB32)
    with QPainter(image) as painter:
        renderer.render(painter)
    return png_of(image)
