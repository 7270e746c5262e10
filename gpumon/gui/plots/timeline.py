"""A run's main plots: host memory, GPU memory and kernel times."""

from gpumon.gui.model.run_model import RunModel
from gpumon.gui.plots.gpu_plot import GpuPlot
from gpumon.gui.plots.host_plot import HostPlot
from gpumon.gui.plots.plot_stack import PlotStack
from gpumon.gui.plots.times_plot import TimesPlot


class Timeline(PlotStack):
    def __init__(self, model: RunModel) -> None:
        host, gpu, times = HostPlot(), GpuPlot(), TimesPlot()
        super().__init__(model, {host: 6, gpu: 5, times: 5})
        self.host, self.gpu, self.times = host, gpu, times
        self.setAccessibleName("Plots")
        model.trial_selected.connect(self._show_selected_trial)

    def _show_selected_trial(self) -> None:
        self.times.selected_trial = trial = self._model.selected_trial
        start_s, end_s = self.span_s
        for plot in self.plots:
            plot.pin(trial.time_s if trial else None)
        if trial and not start_s <= trial.time_s <= end_s:
            self._drag_to(*(trial.time_s + side * (end_s - start_s) / 2 for side in (-1, 1)))
        self._draw_soon()
