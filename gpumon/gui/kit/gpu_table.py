"""The table of GPUs."""

from gpumon.gui.kit.table import Table
from gpumon.views import gpus
from gpumon.views.gpus import GpuRow as GpuRow


def gpu_table(of_a_run: bool, when_empty: str) -> Table[GpuRow]:
    return Table("GPUs", gpus.OF_A_RUN if of_a_run else gpus.OF_A_MACHINE, when_empty)
