"""What the writer of a whole run is given, and the writers of the report and its picture."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import BinaryIO

from gpumon.formats.exports.losses import count_losses
from gpumon.formats.exports.stretch import Excerpt

Progress = Callable[[float | None], None]
"""Is told often what share is done, if that is known. It cancels the export by raising."""


@dataclass(frozen=True, kw_only=True)
class ExportJob(Excerpt):
    progress: Progress
    svg_to_png: Callable[[str], bytes] | None
    with_output: bool = False


def write_page(file: BinaryIO, job: ExportJob) -> None:
    from gpumon.formats.exports.page import page

    state = job.state()
    count_losses(job.source)
    file.write(page(job.origin, state, job.stretch, job.source.damage).encode())


def write_picture(file: BinaryIO, job: ExportJob) -> None:
    from gpumon.formats.exports.charts import sheet

    assert job.svg_to_png, "only the window's code can draw"
    state = job.state()
    file.write(job.svg_to_png(sheet(job.origin.name_in(state), state, job.stretch)))
