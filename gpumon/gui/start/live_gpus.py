"""This machine's GPUs and who is on each, for the start page. They are read while in view."""

import functools
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING

from PySide6.QtCore import Qt, QTimer, Signal, SignalInstance
from PySide6.QtWidgets import QMenu, QWidget

from gpumon.gui.kit.background import in_background
from gpumon.gui.kit.layouts import FLUSH, Spring, hbox, vbox
from gpumon.gui.kit.pacing import Sight
from gpumon.gui.kit.steady import Steady
from gpumon.gui.kit.table import Table
from gpumon.gui.kit.widgets import label, menu_text, restyle, tool_button, tooltip
from gpumon.protocol.records import Attachment
from gpumon.sensors.gpu_sampler import VENDORS
from gpumon.sensors.gpu_source import GpuSource
from gpumon.sensors.readings import GpuReading
from gpumon.state.gpus import gpu_label
from gpumon.units import format_size
from gpumon.views.columns import Column
from gpumon.views.gpus import OF_A_MACHINE, GpuRow

if TYPE_CHECKING:
    from gpumon.launch.gpu_users import GpuUser
    from gpumon.runlog.source import Source

_MAX_ROWS = 8
_LINKS, _NAME_PX = 2, 110
_POLL_MS = 200
_POLLS_A_READING = 5
_LOOKING = "Looking for GPUs…"
_NONE = "None found. Sweeps will use the CPU."


_USERS = Column[GpuRow]("Used by", lambda _: "")


def _identify(pids: set[int]) -> "dict[int, GpuUser]":
    from gpumon.launch.gpu_users import gpu_users  # on a thread, so that the window is up sooner

    return gpu_users(pids)


def _open(user: "GpuUser") -> "Source":
    from gpumon.launch.machine import Machine

    if user.run_path:
        return Machine().open(user.run_path)
    return Machine().attach(Attachment(user.pid, user.start_ticks or 0))


class UserLinks(QWidget):
    """Who is on one GPU, oldest first, so that none moves. Those that do not fit are in a menu."""

    def __init__(self, choose: "Callable[[GpuUser], None]") -> None:
        super().__init__()
        self._choose, self._sizes = choose, dict["GpuUser", int]()
        self.links = [tool_button("", functools.partial(self._click, n)) for n in range(_LINKS)]
        self.more = tool_button("", self._offer_rest)
        for link in (*self.links, self.more):
            link.setProperty("look", "link")
        hbox(*self.links, self.more, Spring(1), of=self, spacing=6, margins=FLUSH)

    def show_users(self, sizes: "dict[GpuUser, int]") -> None:
        self._sizes = dict(sorted(sizes.items(), key=lambda e: (not _is_ours(e[0]), e[0].pid)))
        for link, user in zip(self.links, self._sizes, strict=False):
            link.setText(self._text(user, _NAME_PX * _LINKS // min(len(sizes), _LINKS)))
            link.setToolTip(tooltip(f"{user.name}\n{user.about}"))
            link.setEnabled(_is_ours(user))
        for index, link in enumerate(self.links):
            link.setVisible(index < len(sizes))
        self.more.setText(f"+{len(sizes) - _LINKS}")
        self.more.setVisible(len(sizes) > _LINKS)

    def _text(self, user: "GpuUser", room_px: int) -> str:
        name = self.fontMetrics().elidedText(user.name, Qt.TextElideMode.ElideMiddle, room_px)
        size_bytes = self._sizes[user]
        return menu_text(name + (f" · {format_size(size_bytes)}" if size_bytes else ""))

    def _click(self, index: int) -> None:
        self._choose([*self._sizes][index])

    def _offer_rest(self) -> None:
        menu = QMenu(self)
        menu.setAttribute(Qt.WidgetAttribute.WA_DeleteOnClose)
        for user in [*self._sizes][_LINKS:]:
            action = menu.addAction(self._text(user, 400), functools.partial(self._choose, user))
            action.setEnabled(_is_ours(user))
        menu.popup(self.more.mapToGlobal(self.more.rect().bottomLeft()))


def _is_ours(user: "GpuUser") -> bool:
    return bool(user.run_path) or user.start_ticks is not None


class LiveGpus(QWidget):
    opened = Signal(object)
    """Carries the source of a run that the user chose, or of a job that is now attached to."""
    failed = Signal(str)

    def __init__(self, page: QWidget) -> None:
        super().__init__()
        self._page_steady = Steady(page)
        self.table = Table("GPUs", [*OF_A_MACHINE, _USERS], "")
        self.table.setSortingEnabled(False)
        self.table.setSelectionMode(Table.SelectionMode.NoSelection)
        self.users: list[UserLinks] = []
        self._known: dict[int, GpuUser] = {}
        self._asked: set[int] = set()
        self._is_identifying = self._is_opening = False
        self.table.hide()
        self.note = label(_LOOKING, "muted", wrap=True)
        self._hint = label("", "muted")
        heading = hbox(label("This machine's GPUs", "strong"), self._hint, grow=self._hint)
        vbox(heading, self.table, self.note, of=self, margins=FLUSH)
        self._sources = [GpuSource(vendor) for vendor in VENDORS if sys.platform == "linux"]
        self._latest: dict[str, GpuReading] = {}
        self._polls = 0
        self._timer = QTimer(self, interval=_POLL_MS)
        self._timer.timeout.connect(self._poll)
        Sight(self, self._on_sight)

    def _on_sight(self, is_seen: bool) -> None:
        if is_seen:
            self._polls, self._asked = 0, set()  # a job may have become a run meanwhile
            self._timer.start()
        else:
            self._timer.stop()
            for source in self._sources:
                source.close()

    def _poll(self) -> None:
        is_due, self._polls = self._polls % _POLLS_A_READING == 0, self._polls + 1
        answers = [each.receive() or (each.ask() if is_due else None) for each in self._sources]
        for answer in filter(None, answers):
            self._latest.update({reading.gpu.uuid: reading for reading in answer.readings})
        if all(source.is_absent for source in self._sources):
            self._timer.stop()
        if any(answers) or not self._timer.isActive():
            self._show()

    def _show(self) -> None:
        sources = self._sources
        uuids = (uuid for source in sources for uuid in source.gpus)
        readings = [self._latest[uuid] for uuid in uuids if uuid in self._latest]
        mixed = sum(bool(source.gpus) for source in sources) > 1
        rows = [GpuRow(gpu_label(each.gpu, mixed), each.gpu, {**each.values}) for each in readings]
        answers = [source.latest for source in sources if source.latest]
        problems = [problem for answer in answers for problem in answer.problems]
        text = " ".join(f"{each}." for each in problems or filter(None, (a.note for a in answers)))
        if not rows and not text:
            text = _LOOKING if len(answers) < len(sources) else _NONE
        moves_page = (len(rows), text) != (len(self.table.rows), self.note.text())
        if (self._page_steady if moves_page else self.table.steady).holds(self._show):
            return
        self.table.replace(rows, identity=lambda row: row.gpu.uuid)
        self._show_users(readings)
        self.table.setVisible(bool(rows))
        self.table.fit_height(min(len(rows), _MAX_ROWS))
        self.note.setText(text)
        self.note.setVisible(bool(text))
        restyle(self.note, "look", "error" if problems else "muted")

    def _show_users(self, readings: list[GpuReading]) -> None:
        pids = {pid for each in readings for pid in each.by_pid or () if pid}
        if pids - self._asked and not self._is_identifying:
            self._asked, self._is_identifying = pids, True
            work = functools.partial(_identify, pids)
            in_background(self, work, self._take_users, lambda _: self._take_users({}), bool)
        for row, reading in enumerate(readings):
            if row == len(self.users):
                self.users.append(UserLinks(self._choose))
                cell = self.table.model().index(row, len(OF_A_MACHINE))
                self.table.setIndexWidget(cell, self.users[row])
            sizes: dict[GpuUser, int] = {}
            for pid, size_bytes in (reading.by_pid or {}).items():
                if user := self._known.get(pid):
                    sizes[user] = sizes.get(user, 0) + (size_bytes or 0)
            self.users[row].show_users(sizes)
        del self.users[len(readings) :]
        has_ours = any(_is_ours(user) for pid, user in self._known.items() if pid in pids)
        self._hint.setText("Click a job to watch it." * has_ours)

    def _take_users(self, known: "dict[int, GpuUser]") -> None:
        self._known, self._is_identifying = known, False
        self._show()

    def _choose(self, user: "GpuUser") -> None:
        """A double-click must not attach twice."""
        if not self._is_opening:
            self._is_opening = True
            done, fail = (functools.partial(self._end, each) for each in (self.opened, self.failed))
            in_background(self, functools.partial(_open, user), done, fail)

    def _end(self, signal: SignalInstance, news: object) -> None:
        self._is_opening, self._asked = False, set()
        signal.emit(news)
