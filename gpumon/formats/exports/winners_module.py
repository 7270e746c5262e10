"""The winners as a Python module: the probe's ``winners.py``, with a run's data in it."""

import pprint
from typing import BinaryIO

from gpumon.errors import InputError
from gpumon.formats.exports.whole_run import ExportJob
from gpumon.probe import SITE_FOLDER
from gpumon.views.portable_winners import portable

_MARK = "WINNERS: list[Json] = ["


def write_module(file: BinaryIO, job: ExportJob) -> None:
    if not (winners := portable(job.origin, job.state())):
        raise InputError("The run has no winner, so there is no module to write.")
    listed = ""
    for winner in winners:
        listed += "\n    {\n"
        for name, value in winner.items():
            text = pprint.pformat(value, width=80, compact=True, sort_dicts=False)
            listed += (
                f"        {name!r}: {text},".replace("\n", "\n" + " " * (12 + len(name))) + "\n"
            )
        listed += "    },"
    source = (SITE_FOLDER / "_gpumon_probe" / "winners.py").read_text("utf-8")
    file.write(source.replace(_MARK, f"{_MARK}{listed}\n", 1).encode())
