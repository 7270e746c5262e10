"""The colours of the window and the page, light and dark."""

from dataclasses import dataclass

from gpumon.protocol.limits import MAX_WORKERS
from gpumon.state import processes

SEATS = {processes.worker_series(number): number for number in range(1, MAX_WORKERS + 1)}
ROLES = {
    processes.TOTAL: "text",
    processes.MAIN: "main",
    processes.COMPILERS: "compilers",
    processes.OWN: "backend",
    processes.SPARE: "spare",
    processes.HELPERS: "helpers",
}
"""The series that have a colour of their own, and the field of the theme that holds it."""
STATE_TONES = {
    "running": "good",
    **dict.fromkeys(("paused", "interrupted"), "warn"),
    **dict.fromkeys(("failed", "died", "disconnected", "unreadable"), "bad"),
}


@dataclass(frozen=True)
class Theme:
    window: str
    surface: str
    stripe: str
    border: str
    outline: str
    field: str
    """The edge of something to type in or tick."""
    selection: str
    text: str
    muted: str
    accent: str
    on_accent: str
    good: str
    good_tint: str
    warn: str
    warn_tint: str
    bad: str
    bad_tint: str
    main: str
    """A job's main process."""
    compilers: str
    backend: str
    spare: str
    helpers: str
    series: tuple[str, ...]
    """Okabe and Ito's hues, moved until all processes differ for each kind of colour blindness."""
    bands: tuple[str, str, str, str]
    """Tensors, waiting blocks, cache, and memory outside the allocator."""

    @property
    def inks(self) -> list[str]:
        """All that a plot is drawn in."""
        roles = map(self.process, ROLES)
        return [self.muted, self.border, self.bad, *roles, *self.series]

    def nth(self, index: int) -> str:
        return self.series[index % len(self.series)]

    def worker(self, number: int) -> str:
        return self.nth(number - 1)

    def process(self, series: str, index: int = 0) -> str:
        """The one colour of a ``ProcessState.series``. Any other series has that of ``index``."""
        if series in SEATS:
            return self.worker(SEATS[series])
        return getattr(self, ROLES[series]) if series in ROLES else self.nth(index)


LIGHT = Theme(
    window="#f3f5f8",
    surface="#ffffff",
    stripe="#f8f9fb",
    border="#dde2e9",
    outline="#c2c9d4",
    field="#848e9e",
    selection="#dfeafb",
    text="#1b2330",
    muted="#5a6576",
    accent="#1766cf",
    on_accent="#ffffff",
    good="#116b45",
    good_tint="#d8f2e4",
    warn="#855400",
    warn_tint="#fdf0d0",
    bad="#b92525",
    bad_tint="#fde5e3",
    main="#7e1ca3",
    compilers="#5a3a0b",
    backend="#6c6e5c",
    spare="#8c94a4",
    helpers="#215657",
    series=("#2b6eb3", "#d08304", "#149a70", "#a33f8a", "#0099fa", "#c35c1d", "#5437d2", "#5d5702"),
    bands=("#6aa5dc", "#eeb45a", "#a5d8b4", "#e6e8ec"),
)
DARK = Theme(
    window="#14181f",
    surface="#1c222b",
    stripe="#202731",
    border="#2d3541",
    outline="#434d5c",
    field="#667286",
    selection="#2a3b55",
    text="#e4e8ee",
    muted="#9ea9ba",
    accent="#5ba3f7",
    on_accent="#0c1522",
    good="#63d6a0",
    good_tint="#17382b",
    warn="#f2bf5c",
    warn_tint="#3a2f16",
    bad="#ff8d85",
    bad_tint="#42211f",
    main="#b74ed5",
    compilers="#9a814f",
    backend="#97a471",
    spare="#5f7281",
    helpers="#409683",
    series=("#29a4c9", "#f1a522", "#3fd19b", "#e46ba6", "#8371ff", "#ee4d14", "#c58bff", "#e7d83a"),
    bands=("#2f62a0", "#b47d26", "#3a8a6c", "#39414d"),
)
