"""Finding which configs a majority outvotes, where there is no reference. Pure, as the schedule is.

Outputs are put into classes by their sketches, as they come. Nobody is judged until the sweep is
over, since the first or the fastest may be the wrong ones. A worker then compares one of each
other class with the majority's, whole, and only that can make a candidate wrong.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

from msgspec.structs import replace

from gpumon.protocol.events import CrossChecked, Trial
from gpumon.protocol.records import Candidate, Outcome, Ruling
from gpumon.state.winners import Group
from gpumon.worker.sketch import NOTHING, Sketch, form_of

_MAX_CLASSES = 64
_QUORUM = 7
_NEAR = 0.1
"""Sketches that are closer than this may turn out to differ only by rounding."""
_NO_FORM = form_of(NOTHING)


@dataclass(frozen=True)
class VoteResult:
    is_comparable: bool = False
    difference: str | None = None


@dataclass(frozen=True)
class VoteStep:
    to_compare: list[Candidate] = field(default_factory=list)
    """A witness, a suspect and another witness. If there are none, the rulings are due."""
    rulings: list[Ruling] = field(default_factory=list)
    to_borrow: Candidate | None = None
    """Before either: another shard's candidate, to be run here only for its vote."""


@dataclass(eq=False)
class OutputClass:
    number: int
    sketch: Sketch
    first: Candidate
    last: Candidate
    count: int = 0


@dataclass
class Vote:
    """Of one kernel and shape. Each form of output is voted on by itself.

    A clear majority of all outputs is also compared with the other forms, which may lack values.
    """

    classes: dict[int, OutputClass] = field(default_factory=dict)
    is_over: bool = False
    is_of_launch: bool = False
    """A job uses the winner at once, so a bare majority is better than none."""
    _offered: list[Candidate] = field(default_factory=list)
    _findings: dict[tuple[int, int], VoteResult] = field(default_factory=dict)
    """By the ids of the first witness and the suspect."""
    _rulings: list[Ruling] = field(default_factory=list)
    _leaders: list[tuple[OutputClass, list[OutputClass]]] | None = None

    def classified(self, outcome: Outcome) -> Outcome:
        """With its class. It keeps its sketch only if it is the first of that."""
        sketch, bare = Sketch.from_text(outcome.output_sketch), replace(outcome, output_sketch=None)
        if sketch is None or outcome.status != "ok":
            return bare
        for each in self.classes.values():
            if each.sketch.matches(sketch):
                return replace(bare, output_class=each.number)
        number = max(self.classes, default=-1) + 1
        return replace(outcome, output_class=number) if number < _MAX_CLASSES else bare

    def note(self, event: Trial | CrossChecked) -> None:
        if isinstance(event, CrossChecked):
            self._rulings += event.rulings
            self.is_over = True
        else:
            self._cast(event.candidate, event.outcome)

    def offer(self, candidate: Candidate) -> None:
        """Another shard's. A shard may have too few of its own for a majority to mean much."""
        if len(self._offered) < _QUORUM:
            self._offered.append(candidate)

    def note_borrowed(self, candidate: Candidate, outcome: Outcome) -> None:
        self._offered.remove(candidate)
        self._cast(candidate, outcome)

    def _cast(self, candidate: Candidate, outcome: Outcome) -> None:
        if (number := outcome.output_class) is not None:
            if sketch := Sketch.from_text(outcome.output_sketch):
                self.classes[number] = OutputClass(number, sketch, candidate, candidate)
            if known := self.classes.get(number):
                known.count, known.last = known.count + 1, candidate
                self.is_over, self._leaders = False, None

    def note_finding(self, witness: Candidate, suspect: Candidate, finding: VoteResult) -> None:
        self._findings[witness.id, suspect.id] = finding

    def sketch_of(self, trial: Trial) -> str | None:
        number = trial.outcome.output_class
        known = None if number is None else self.classes.get(number)
        return known.sketch.text() if known else None

    def ballot_of(self, outcome: Outcome) -> int | None:
        """Its class, if it has an output that can be outvoted."""
        known = None if outcome.output_class is None else self.classes.get(outcome.output_class)
        return known.number if known and known.sketch.form != _NO_FORM else None

    def majority_so_far(self) -> int | None:
        """The class of output that has a clear majority, by the sketches alone."""
        counts = {n: c.count for n, c in self.classes.items() if c.sketch.form != _NO_FORM}
        (number, most), (_, rival) = [*Counter(counts).most_common(2), (0, 0), (0, 0)][:2]
        return number if self._is_clear(most, sum(counts.values()), rival) else None

    def next_step(self, group: Group) -> VoteStep | None:
        """None when the finals may begin.

        A finalist may have no class, if there were too many or an earlier release timed it.
        """
        if not self.is_over:
            votes = sum(c.count for c in self.classes.values() if c.sketch.form != _NO_FORM)
            if self._offered and (votes == 1 or (len(self.classes) > 1 and votes < _QUORUM)):
                return VoteStep(to_borrow=self._offered[0])
            return self._count()
        confirmed = {each.output_class for each in self._rulings if each.checked and not each.error}
        majorities = [each for each in self.classes.values() if each.number in confirmed]
        if not majorities:
            return None
        leader = max(majorities, key=lambda each: each.count)
        ruled = {each.id for each in self._rulings}
        for trial in group.finalists():
            outcome, candidate = trial.outcome, trial.candidate
            if outcome.output_class is None and not (outcome.checked or candidate.id in ruled):
                if (finding := self._findings.get((leader.first.id, candidate.id))) is None:
                    return VoteStep([leader.first, candidate, leader.last])
                return VoteStep(rulings=[replace(_ruling(finding, leader.count), id=candidate.id)])
        return None

    def _count(self) -> VoteStep | None:
        rulings: dict[int, Ruling] = {}
        was_contested = False
        for leader, others in self._contests():
            if all(each.number in rulings for each in (leader, *others)):
                continue
            if step := self._comparison_due(leader, others):
                return step
            findings = {each: self._findings[leader.first.id, each.first.id] for each in others}
            findings[leader] = VoteResult(is_comparable=True)
            total = sum(each.count for each in findings)
            agreed = sum(c.count for c, f in findings.items() if f == findings[leader])
            rival = max((c.count for c, f in findings.items() if f.difference), default=0)
            was_contested |= bool(others)
            if not self._is_clear(agreed, total, rival):
                continue
            rulings = {c.number: _ruling(f, agreed) for c, f in findings.items()} | rulings
            strangers = [each for each in self.classes.values() if each not in findings]
            forms: Counter[str] = Counter()
            for each in strangers:
                forms[each.sketch.form] += each.count
            if strangers and self._is_clear(agreed, total + forms.total(), max(forms.values())):
                if step := self._comparison_due(leader, strangers):
                    return step
                for each in strangers:
                    if (finding := self._findings[leader.first.id, each.first.id]).difference:
                        rulings[each.number] = _ruling(finding, agreed)
        ruled = {each.output_class for each in self._rulings}
        due = [replace(each, output_class=n) for n, each in rulings.items() if n not in ruled]
        # With no majority, that is recorded too, so that a resume does not look for one again.
        return VoteStep(rulings=due) if due or was_contested or self._rulings else None

    def _is_clear(self, agreed: int, total: int, rival: int) -> bool:
        return 2 * agreed > total > 1 and (self.is_of_launch or agreed >= 2 * rival)

    def _comparison_due(self, leader: OutputClass, others: list[OutputClass]) -> VoteStep | None:
        for each in others:
            if (leader.first.id, each.first.id) not in self._findings:
                return VoteStep([leader.first, each.first, leader.last])
        return None

    def _contests(self) -> list[tuple[OutputClass, list[OutputClass]]]:
        """For each form in which most outputs are near one class: that class, and the others."""
        if self._leaders is None:
            forms: defaultdict[str, list[OutputClass]] = defaultdict(list)
            for each in self.classes.values():
                forms[each.sketch.form].append(each)
            forms.pop(_NO_FORM, None)
            self._leaders = []
            for rivals in forms.values():
                nearness = {
                    one: [(1 - one.sketch.distance(c.sketch) / _NEAR, c.count) for c in rivals]
                    for one in rivals
                }
                leader = max(rivals, key=lambda c: sum(s * n for s, n in nearness[c] if s > 0))
                near = sum(count for share, count in nearness[leader] if share > 0)
                leaders = [leader] if 2 * near > sum(each.count for each in rivals) else []
                if self.is_of_launch and not leaders:  # they may differ only in partial sums
                    leaders = sorted(rivals, key=lambda each: -each.count)[:2]
                self._leaders += [(one, [c for c in rivals if c is not one]) for one in leaders]
        return self._leaders


def _ruling(finding: VoteResult, majority: int) -> Ruling:
    error = f"It disagrees with {majority:,} configs that agree with each other: "
    return Ruling(
        checked=finding.is_comparable, error=finding.difference and error + finding.difference
    )
