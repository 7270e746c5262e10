"""Leaks that RSS does not show: open files, /dev/shm and memfds."""

from gpumon.findings.words.facts import Tense, Wording
from gpumon.findings.words.leaks import GrowthFacts, Leakers, roughly
from gpumon.protocol.events import Found
from gpumon.protocol.values import Real, Whole
from gpumon.units import format_size

_BATCHES = (
    "These are PyTorch's shared tensors, such as a DataLoader's batches: "
    "keep a clone() of each, or none."
)


class HoldingFacts(GrowthFacts, frozen=True):
    who: Leakers | None
    """None if no live process took it."""
    pattern: str | None
    """What most of the newest files are called."""

    def _said(
        self, found: Found, tense: Tense, amount: str, at_limit: tuple[str, str], advice: str
    ) -> Wording:
        """``at_limit`` names what fills, and its limit."""
        name, is_one = str(self.who or "The job"), not self.who or self.who.count == 1
        (what, limit), forecast = at_limit, found.forecast
        if found.has_levelled:
            return Wording(f"{name} took {amount} for a while, then levelled off.")
        if "since_s" not in found.evidence:
            message = f"{name} {tense('holds' if is_one else 'hold', 'held')} {amount}."
        elif self.is_in_doubt(found):
            takes = tense("is taking" if is_one else "are taking", "took")
            message = f"{name} {takes} {amount}, which may {tense('be', 'have been')} a leak."
        else:
            message = f"{name} {tense('leaks' if is_one else 'leak', 'leaked')} {amount}."
        if forecast and (left_s := forecast.reached_in_s(forecast.bytes_per_s)):
            will = f" At this rate, {what} reaches {limit} in about {roughly(left_s)}."
            would = f" At that rate, {what} would have reached {limit} in {roughly(left_s)}."
            message += tense(will, would if found.active else "")
        elif forecast or "since_s" not in found.evidence:
            message += f" {what[:1].upper()}{what[1:]} {tense('is', 'was')} at {limit}."
        if self.pattern:
            is_batch = self.pattern.startswith("/dev/shm/torch_")
            advice = _BATCHES if is_batch else f"The newest are mostly {self.pattern}. {advice}"
        return self._wording(found, tense, message, advice)


class HandleLeak(HoldingFacts, frozen=True, tag="handles"):
    """The figures are of the process that leaks most."""

    EVIDENCE = ("open_files", "file_limit")
    open_files: Whole
    file_limit: Whole | None
    files_per_s: Real | None

    def words(self, found: Found, tense: Tense) -> Wording:
        amount = f"{self.open_files:,} open files"
        if self.files_per_s:
            amount = f"{float(f'{self.files_per_s * 3600:.2g}'):,.0f} open files an hour"
            amount += " each" * bool(self.who and self.who.count > 1)
        at_limit = "the count", f"its limit of {self.file_limit or 0:,} (ulimit -n)"
        advice = "Close each once it has been used. A higher limit only buys time."
        return self._said(found, tense, amount, at_limit, advice)


class SharedLeak(HoldingFacts, frozen=True, tag="shared"):
    EVIDENCE = ("held_bytes", "limit_bytes")
    place: str
    held_bytes: Whole
    limit_bytes: Whole | None
    """The most that the job can hold there."""
    fills_memory: bool
    """The host's memory runs out before the mount does."""

    def words(self, found: Found, tense: Tense) -> Wording:
        amount, rate = format_size(self.held_bytes), found.bytes_per_s
        amount = f"{format_size(rate * 3600)} an hour" if rate else amount
        limit = f"the {format_size(self.limit_bytes)} that "
        limit += "memory has room for" if self.fills_memory else f"{self.place} has room for"
        advice = "Close each once it has been used."
        if self.place != "memfd":
            advice = (
                "Close and delete each once it has been used: one with a name outlasts the job."
            )
        return self._said(found, tense, f"{amount} in {self.place}", ("it", limit), advice)
