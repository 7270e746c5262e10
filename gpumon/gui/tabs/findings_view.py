"""Findings: the most urgent as a banner with its remedies, and all of them in a tab."""

from PySide6.QtCore import Signal
from PySide6.QtWidgets import QPushButton, QSplitter

from gpumon.findings.kinds import in_words, is_alarm
from gpumon.gui.kit.banner import Banner
from gpumon.gui.kit.steady import Steady
from gpumon.gui.kit.table import LiveTable
from gpumon.gui.kit.widgets import button, text_view
from gpumon.gui.model.run_model import RunModel
from gpumon.protocol.records import Remedy
from gpumon.views import controls, history


class FindingsBanner(Banner):
    all_asked = Signal()
    raised = Signal(str)
    """Carries the message of each alert that is sent while the run is open."""

    def __init__(self, model: RunModel) -> None:
        self.restart = button("Restart", self._restart)
        self.cap = button("Cap", self._cap, "primary")
        self.dismiss = button("Dismiss", self._dismiss)
        super().__init__(self.cap, self.restart, self.dismiss)
        self._steady = Steady(self)
        self._model = model
        self._shown: history.ShownFinding | None = None
        self._dismissed: set[tuple[tuple[str, str], int]] = set()
        self._announced: set[tuple[tuple[str, str], int]] | None = None
        model.changed.connect(self._announce)

    def refresh(self) -> None:
        """A button never comes to mean something else while it is aimed at."""
        for each in (self.restart, self.cap):
            each.setEnabled(self._model.takes_commands)
        self._steady.run(self._show_first)

    def _show_first(self) -> None:
        model, state = self._model, self._model.state
        current = [
            each
            for each in ([] if model.loading else history.pressing(state, model.is_live))
            if (each.key, each.found.alerts) not in self._dismissed  # it returns with each alert
        ]
        self._shown = finding = current[0] if current else None
        if finding is None:
            self.say(None)
            return
        remedy, whole = self._remedy(), ["\n".join(each.words).strip() for each in current]
        more = f" (and {len(current) - 1} more)" if len(current) > 1 else ""
        self.say("\n\n".join(whole), finding.gravity, finding.headline + more)
        self.restart.setVisible(controls.remedy_restart(remedy) is not None)
        self.restart.setText(controls.restart_label(remedy))
        self.cap.setVisible(controls.remedy_cap(remedy) is not None)
        self.cap.setText(controls.cap_label(remedy, state))

    def _links(self) -> list[QPushButton]:
        return [button("Evidence, and all findings", self.all_asked.emit)]

    def _remedy(self) -> Remedy:
        return (self._model.is_live and self._shown and self._shown.found.remedy) or Remedy()

    def _restart(self) -> None:
        if command := controls.remedy_restart(self._remedy()):
            self._model.send(command)

    def _cap(self) -> None:
        if command := controls.remedy_cap(self._remedy()):
            self._model.send(command)

    def _dismiss(self) -> None:
        if self._shown:
            self._dismissed.add((self._shown.key, self._shown.found.alerts))
            self._steady.run(self._show_first, at_once=True)

    def _announce(self) -> None:
        model, findings = self._model, self._model.state.findings
        sent = {  # a backend of an older release does not count its alerts
            (key, each.found.alerts)
            for key, each in findings.items()
            if each.found.alerts or is_alarm(each)
        }
        new = set() if self._announced is None else sent - self._announced
        self._announced = None if model.loading else sent
        for key, _ in new if model.is_live else ():
            self.raised.emit(in_words(findings[key].found).message)


class FindingsTab(QSplitter):
    def __init__(self, model: RunModel) -> None:
        super().__init__(childrenCollapsible=False)
        self.table = LiveTable(
            "Findings",
            history.FINDINGS,
            history.NOTHING_FOUND,
            lambda: history.findings(model.state, model.is_live),
            lambda finding: finding.key,
        )
        self.details = text_view(name="The selected finding")
        self.details.setFont(self.font())
        self.details.hide()
        self.addWidget(self.table)
        self.addWidget(self.details)
        self.setSizes([550, 450])
        self.table.selectionModel().selectionChanged.connect(self._show_details)

    def refresh(self) -> None:
        self.table.refresh()
        if self.table.rows and self.table.selected() is None:
            self.table.selectRow(0)
        self._show_details()

    def _show_details(self) -> None:
        if finding := self.table.selected():
            text = "\n\n".join(filter(None, (*finding.words, finding.evidence, finding.stacks)))
            if text != self.details.toPlainText():  # or the user's selection would be lost
                position = self.details.verticalScrollBar().value()
                self.details.setPlainText(text)
                self.details.verticalScrollBar().setValue(position)
            self.details.show()
