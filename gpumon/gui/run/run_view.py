"""One run's tab."""

import functools
import itertools
from collections.abc import Callable
from typing import TYPE_CHECKING, cast

from PySide6.QtCore import QEvent, Qt, QTimer, Signal
from PySide6.QtWidgets import QApplication, QSplitter, QTabBar, QWidget

from gpumon.gui.kit import settings
from gpumon.gui.kit.background import in_background
from gpumon.gui.kit.banner import Banner, BannerSlot
from gpumon.gui.kit.layouts import vbox
from gpumon.gui.kit.pacing import Redraws, Sight, is_seen
from gpumon.gui.kit.steady import Steady
from gpumon.gui.kit.widgets import ElidedLabel, button, confirm, first_control, label
from gpumon.gui.model.glance import (
    can_resume_anyway,
    host_of,
)
from gpumon.gui.model.run_model import RunModel
from gpumon.gui.plots.timeline import Timeline
from gpumon.gui.run.run_header import RunHeader
from gpumon.gui.run.workers_panel import WorkersPanel
from gpumon.gui.tabs.findings_view import FindingsBanner
from gpumon.gui.tabs.results import Results
from gpumon.protocol.commands import RestartJob
from gpumon.runlog.damage import as_sentence
from gpumon.views import controls, endings, history, wording

if TYPE_CHECKING:
    from gpumon.sources.remote.source import RemoteSource

_PLOTS_SHARE = 0.012
_PANELS_SHARE = 0.007
_FEW_WORKERS = 8
_PROMPT_S = 0.16
_LOGGED_OUT = "The link to its host has closed. Zooming in and exporting need it."
_MOMENT_S = 600
_SIZES = {"across": [900, 330], "down": [680, 320]}


class RunView(QWidget):
    resume_asked = Signal(bool)
    """Carries whether changes to the spec, device or libraries are allowed."""
    edit_asked = Signal()
    annotate_asked = Signal()
    delete_asked = Signal()
    commands_changed = Signal()

    def __init__(self, model: RunModel, parent: QWidget | None) -> None:
        super().__init__(parent)
        self.model = model
        model.setParent(self)
        self._wants_workers = settings.text("workers") != "hidden"
        self._was_active = self._was_live = False
        self._outline: object = None
        self._command_names: list[str] = []
        self.header = RunHeader(model)
        self.header.resume.clicked.connect(lambda: self.resume_asked.emit(False))
        self.header.export.clicked.connect(self._ask_export)
        self.edit_button = button("Change settings…", self.edit_asked.emit)
        self.anyway_button = button("Resume anyway", lambda: self.resume_asked.emit(True))
        self.login_button = button("Log in", self._log_in, "primary")
        self.banner = Banner(self.login_button, self.edit_button, self.anyway_button)
        self.refusal = Banner(button("Dismiss", lambda: self.refusal.say(None)))
        self.notes = Banner(button("Dismiss", self._dismiss_notes))
        self._notes_text = self._dismissed_notes = ""
        self.findings = FindingsBanner(model)
        self._calm = ElidedLabel("muted")
        self.banners = BannerSlot(self._calm, self.refusal, self.banner, self.findings, self.notes)
        self.timeline = Timeline(model)
        self.timeline.set_clock_time(settings.text("axis") != "elapsed")
        self.workers = WorkersPanel(model)
        across = QSplitter(self, childrenCollapsible=False, handleWidth=8)
        self.results = Results(model, across, self)
        self._lay_out(across)
        self._steady = Steady(across)
        self._plots = Redraws(self.timeline, self.timeline.refresh, _PLOTS_SHARE)
        self._panels = Redraws(self, self._refresh_panels, _PANELS_SHARE)
        self._panels.rest_s = (0.2, 3.0)
        self._clock = QTimer(self, interval=1000, timerType=Qt.TimerType.PreciseTimer)
        self._clock.timeout.connect(self._tick)
        Sight(self, lambda _: self._on_changed(at_once=True))
        Sight(self.timeline, lambda _: self._on_changed(at_once=True))
        self.timeline.times.trial_clicked.connect(self.results.show_trial)
        self.timeline.stretch_chosen.connect(self._on_stretch)
        self.results.stretch_cleared.connect(self.timeline.clear_stretch)
        self.results.moment_chosen.connect(self._show_moment)
        self.findings.all_asked.connect(lambda: self.results.show_page("Findings"))
        model.changed.connect(self._on_changed)
        model.restart_asked.connect(self._ask_restart)
        model.failed.connect(self.refusal.say)
        model.failed.connect(self._refresh_banner)
        self.refusal.said.connect(self._refresh_slot)
        model.answered.connect(lambda: self.refusal.say(None))
        self.header.rearranged.connect(self.commands_changed)

    @property
    def shows_workers(self) -> bool:
        return self.model.is_live and self._wants_workers

    def commands(self) -> dict[str, Callable[[], object]]:
        """What the menus may do just now."""
        model, header, results = self.model, self.header, self.results
        buttons = {
            "pause": header.pause,
            "restart_job": header.restart_job,
            "detach": header.detach,
            "stop": header.stop,
            "resume": header.resume,
            "export": header.export,
        }
        found: dict[str, Callable[[], object]] = {
            name: each.click
            for name, each in buttons.items()
            if each.isEnabled() and not each.isHidden()
        }
        found |= {name: functools.partial(results.show_page, name) for name in results.offered()}
        found |= {
            "show_all": self.timeline.show_all,
            "zoom_in": self.timeline.zoom_in,
            "zoom_out": self.timeline.zoom_out,
            "filter": results.begin_filter,
            "next_pane": self._focus_next_pane,
            "reset_layout": self._reset_layout,
        }
        is_steered = model.takes_commands and model.state.request.kind != "attached"
        sometimes: dict[str, tuple[object, Callable[[], object]]] = {
            "restart_workers": (is_steered, self.workers.restart_all.click),
            "cap": (is_steered, self._begin_cap),
            "again": (self._can_run_again(), self.edit_asked.emit),
            "annotate": (model.source.own_folder, self.annotate_asked.emit),
            "delete": (model.source.own_folder and model.ended, self.delete_asked.emit),
            "log_in": (host_of(model.source), self._log_in),
            "follow": (model.is_live, self.timeline.follow),
            "workers": (model.is_live, lambda: self._want_workers(not self._wants_workers)),
            "compare": (header.compare.isEnabled(), header.compare.click),
            "clear_stretch": (model.stretch, self.timeline.clear_stretch),
        }
        return found | {name: command for name, (can, command) in sometimes.items() if can}

    def _lay_out(self, across: QSplitter) -> None:
        across.addWidget(self.timeline)
        across.addWidget(self.workers)
        across.setStretchFactor(0, 1)
        self._splitters = {"across": across, "down": self.results.splitter}
        for name, splitter in self._splitters.items():
            if not splitter.restoreState(settings.layout(name)):
                splitter.setSizes(_SIZES[name])
            saver = QTimer(self, singleShot=True, interval=300)
            saver.timeout.connect(functools.partial(self._save_layout, name))
            splitter.splitterMoved.connect(lambda *_, saver=saver: saver.start())
        above = (self.header, self.banners)
        self._column = vbox(*above, of=self, spacing=6, margins=(12, 6, 12, 10))
        self._reading = label("Reading the run…", "muted")
        self._reading.setAlignment(Qt.AlignmentFlag.AlignCenter)
        self._column.addWidget(self._reading, 1)
        self._column.addWidget(self.results, 1)
        self.results.hide()
        self._order_focus()

    def _order_focus(self) -> None:
        """From the top down, which is not the order in which the panes were made."""
        results = self.results
        panes = [self.header, self.banners, results.tab_bar, results.stretch_button]
        panes += [self.timeline, self.workers, *results.tab_order(), *results.pages.values()]
        chain, widget = [], self.nextInFocusChain()
        while widget and widget is not self:
            chain.append(widget)
            widget = widget.nextInFocusChain()
        controls = [w for w in chain if w.focusPolicy() != Qt.FocusPolicy.NoFocus]
        controls = [each for each in controls if not each.focusProxy()]
        ordered = (each for pane in panes for each in controls if pane.isAncestorOf(each))
        for before, after in itertools.pairwise(dict.fromkeys(ordered)):
            self.setTabOrder(before, after)

    def _save_layout(self, name: str) -> None:
        settings.remember(name, self._splitters[name].saveState())

    def _reset_layout(self) -> None:
        self._want_workers(True)
        for name, splitter in self._splitters.items():
            splitter.setSizes(_SIZES[name])
            settings.remember(name, "")

    def _want_workers(self, wanted: bool) -> None:
        self._wants_workers = wanted
        settings.remember("workers", "shown" if wanted else "hidden")
        self._refresh_panels()

    def _begin_cap(self) -> None:
        self._want_workers(True)
        self.results.show_page("Timeline")
        self.workers.max_rss.setFocus(Qt.FocusReason.ShortcutFocusReason)

    def _focus_next_pane(self) -> None:
        tabs, page = self.results.tab_bar, self.results.currentWidget()
        parts = (self.header, self.banners, tabs, self.timeline, self.workers, page)
        panes = {pane: control for pane in parts if pane and (control := first_control(pane))}
        focused = QApplication.focusWidget()
        entered = (n for n, pane in enumerate(panes) if focused and pane.isAncestorOf(focused))
        now = next(entered, -1)
        [*panes.values()][(now + 1) % len(panes)].setFocus(Qt.FocusReason.TabFocusReason)

    def _ask_export(self) -> None:
        from gpumon.gui.dialogs.export_dialog import ExportDialog

        model = self.model
        dialog = ExportDialog(self, model.source, model.name, model.stretch, self.timeline)
        dialog.plots_wanted.connect(lambda: self.results.show_page("Timeline"))
        dialog.submitted.connect(model.answered.emit)
        dialog.open()

    def _ask_restart(self) -> None:
        model = self.model
        restart = functools.partial(model.send, RestartJob(), is_confirmed=True)
        text = controls.restart_job_warning(model.name, model.state)
        confirm(self, "Restart the job?", text, "Restart the job", restart)

    def _dismiss_notes(self) -> None:
        self._dismissed_notes = self._notes_text
        self.notes.say(None)

    def _reveal(self) -> None:
        """Empty plots would say that there is nothing, and drawing them would delay the run."""
        self._reading.hide()
        self._refresh_panels()
        self.results.show()
        QApplication.sendPostedEvents(None, QEvent.Type.LayoutRequest)
        if not isinstance(QApplication.focusWidget(), QTabBar):
            (self.timeline if self.timeline.isVisible() else self.results.summary).setFocus()

    def _log_in(self) -> None:
        log_in = cast("RemoteSource", self.model.source).log_in
        in_background(
            self, log_in, lambda _: self._refresh_banner(), self.refusal.say, discard=lambda _: None
        )

    def _can_run_again(self) -> bool:
        source = self.model.source
        return bool(source.own_folder or host_of(source)) and source.request.kind != "attached"

    def _show_moment(self, time_s: float) -> None:
        self.results.show_page("Timeline")
        start_s, end_s = self.timeline.span_s
        half_s = min(end_s - start_s, max(10, self.model.state.time_s / 4), _MOMENT_S) / 2
        self.timeline.follow_button.setChecked(False)
        self.timeline.show_span(time_s - half_s, time_s + half_s)

    def _on_stretch(self, stretch: tuple[float, float] | None) -> None:
        self.results.show_stretch(stretch)
        self.commands_changed.emit()

    def _on_changed(self, at_once: bool = False) -> None:
        if not is_seen(self):
            self._clock.stop()
            return
        model, state = self.model, self.model.state
        if not self._reading.isHidden():
            if model.loading:  # which tab leads is not known yet
                self.header.refresh()
                self._refresh_banner()
                self._column.activate()  # Qt puts this off for what appears while a tab is shown
                return
            self._reveal()
        origin = model.source.origin
        outline = (model.standing, model.link, origin, state.limits, len(state.findings))
        at_once, self._outline = at_once or outline != self._outline, outline
        self._plots.rest_s = (0.08, _PROMPT_S if self._is_prompt() else 3.0)
        self._panels.request(at_once)
        self._plots.request(at_once)
        if not model.takes_commands:
            self._clock.stop()
        elif not self._clock.isActive():
            self._clock.start()

    def _is_prompt(self) -> bool:
        """Whether each timing is drawn as it comes: with few workers, while the user is here."""
        state, is_active = self.model.state, self.isActiveWindow()
        self._was_active |= is_active  # with no window manager, it never is
        workers = state.limits.workers or len(state.processes.alive)
        is_small = not state.parts and workers <= _FEW_WORKERS
        return self.model.is_live and is_small and is_active == self._was_active

    def _tick(self) -> None:
        self.header.refresh()
        self._panels.request()

    def _refresh_panels(self) -> None:
        self._refresh_banner()
        if self.model.is_live or not self._steady.holds(self._refresh_panels):
            self.workers.setVisible(self.shows_workers)
        for part in (self.header, self.findings, self.results):
            part.refresh()
        self._refresh_slot()
        if self.shows_workers:
            self.workers.refresh()
        if (names := [*self.commands()]) != self._command_names:
            self._command_names = names
            self.commands_changed.emit()

    def _refresh_slot(self) -> None:
        """It is kept for a banner that may come. An ended run's findings are in its Summary."""
        self._was_live |= self.model.is_live
        is_needed = any(each.text for each in (self.refusal, self.banner, self.notes))
        self.banners.setVisible(self._was_live or is_needed)

    def _refresh_banner(self) -> None:
        model, state = self.model, self.model.state
        is_quiet = model.loading or (state.state == "running" and not state.parts)
        reason = None if is_quiet else endings.in_full(state)
        is_grave = bool(reason) and endings.standing(state) in ("failed", "interrupted", "died")
        if model.is_snapshot:
            reason, is_grave = "This copy was made while the run was still going.", False
        needs_login = getattr(model.source, "needs_login", False)
        link = model.link if model.is_cut_off else _LOGGED_OUT if needs_login else None
        lines = [link, model.read_error or reason]
        is_grave = is_grave or model.is_cut_off or bool(model.read_error)
        text, ending, lead = "\n".join(filter(None, lines)), state.status.ending, ""
        if ending and ending.exception and ending.cause == "exit_code" and text == reason:
            lead = f"{wording.first_sentence(text).removesuffix('.')}: {ending.exception}"
        self.banner.say(text, "bad" if is_grave else "warn", lead)
        warnings = model.source.damage.warnings
        notes = [
            None if model.is_log else wording.caveat(state.plan),
            *map(as_sentence, warnings[:3]),
            f"Log > About lists {len(warnings) - 3:,} more." if len(warnings) > 3 else None,
        ]
        text = " ".join(filter(None, notes))
        tone = "note" if model.is_log else "warn"
        self.notes.say(None if text == self._dismissed_notes else text, tone)
        self._notes_text = text
        self._calm.setText("" if model.loading else history.calm(state, model.is_live))
        self.login_button.setVisible(needs_login)
        has_failed = model.ended and state.state == "failed"
        self.edit_button.setVisible(has_failed and self._can_run_again())
        self.anyway_button.setVisible(can_resume_anyway(model))
