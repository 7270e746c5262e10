"""Fetching what a long run's state has thinned out, for the stretch that is in view."""

import dataclasses

from PySide6.QtCore import QObject, QTimer, Signal

from gpumon.gui.kit.background import in_background
from gpumon.gui.model.run_model import RunModel
from gpumon.state.curves import Closeup
from gpumon.state.run import RunState

_SETTLE_MS = 150
_MARGIN = 0.2
_COARSE_PX = 3


class ZoomDetail(QObject):
    arrived = Signal()

    def __init__(self, model: RunModel, parent: QObject) -> None:
        super().__init__(parent)
        self._model = model
        self.closeup: Closeup | None = None
        self.is_fetching = False
        self._wanted: tuple[float, float] | None = None
        self._asked: tuple[float, float] | None = None
        self._shown: tuple[object, RunState] | None = None
        self._settle = QTimer(self, singleShot=True, interval=_SETTLE_MS)
        self._settle.timeout.connect(self._fetch)

    @property
    def is_waiting(self) -> bool:
        return self.is_fetching or self._settle.isActive()

    def state_for(self, start_s: float, end_s: float, pixels: float, insists: bool) -> RunState:
        """The state to draw now. If there is finer detail to be had, it follows.

        A caller that ``insists`` wants what the segments have, even if it is no finer.
        """
        state, closeup = self._model.state, self.closeup
        fine_s = _COARSE_PX * (end_s - start_s) / pixels
        end_s = min(end_s, state.curves.thinned_until_s)
        if start_s >= end_s or (state.curves.bucket_s <= fine_s and not insists):
            self._settle.stop()
            return state
        covers = closeup and closeup.start_s <= start_s and end_s <= closeup.end_s
        if closeup and covers and closeup.bucket_s <= fine_s:
            self._settle.stop()
        elif self._wanted != (start_s, end_s):
            self._wanted = start_s, end_s
            self._settle.start()
        if closeup is None or (closeup.bucket_s > state.curves.bucket_s and not insists):
            return state
        version = (id(closeup), self._model.version)
        if self._shown is None or self._shown[0] != version:
            self._shown = version, dataclasses.replace(state, curves=state.curves.spliced(closeup))
        return self._shown[1]

    def _fetch(self) -> None:
        if self.is_fetching or self._wanted is None or self._wanted == self._asked:
            return
        self.is_fetching, self._asked = True, self._wanted
        (start_s, end_s), source = self._wanted, self._model.source
        margin_s, kernels = _MARGIN * (end_s - start_s), list(self._model.state.trials.kernels)
        in_background(
            self,
            lambda: source.closeup(start_s - margin_s, end_s + margin_s, kernels),
            self._take,
            lambda _: self._take(None),  # the overview stays, and a bad link has its own banner
            discard=lambda _: None,
        )

    def _take(self, closeup: Closeup | None) -> None:
        self.is_fetching, self.closeup, self._shown = False, closeup or self.closeup, None
        if self._wanted != self._asked:
            self._wanted = None
        self.arrived.emit()
