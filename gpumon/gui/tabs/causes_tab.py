"""What each kernel and value leaves behind, in the whole run or in the selected stretch."""

from gpumon.gui.kit.background import in_background
from gpumon.gui.kit.table import Table
from gpumon.gui.model.run_model import RunModel
from gpumon.state.causes import Cause, Causes
from gpumon.views.columns import Column
from gpumon.views.memory import CAUSES

_LONGEST_TRIAL_S = 3600
_NO_CAUSES = "What each kernel and value leaves behind will be here."


class CausesTable(Table[Cause]):
    def __init__(self, model: RunModel) -> None:
        self._run = model
        self._counted: object = None
        super().__init__("Causes", [*CAUSES, Column("", lambda cause: "")], _NO_CAUSES)

    def refresh(self) -> None:
        state, stretch, source = self._run.state, self._run.stretch, self._run.source
        is_past = stretch is not None and stretch[1] < state.time_s
        if self._counted == (wanted := (stretch, is_past or state.done)):
            return
        self._counted = wanted

        def count(numbers: range | None) -> Causes:
            from gpumon.runlog.past.trial_table import ran_during, to_trials

            assert stretch
            causes = Causes()
            for table in source.trial_tables(numbers):
                if self._counted is not wanted:
                    break
                causes.add(to_trials(ran_during(table, *stretch)))
            return causes

        if stretch is None:
            self._list(state.trials.causes(), wanted)
        elif not state.trials.forgotten or stretch[0] > state.curves.thinned_until_s:
            pairs = zip(state.trials.latest, state.trials.starts_s, strict=True)
            start_s, end_s = stretch
            during = (each for each, at_s in pairs if each.time_s >= start_s and at_s <= end_s)
            self._list(Causes().add(during), wanted)
        else:
            self._list(Causes(), wanted, "Reading the trials of this stretch…")
            # A trial that began in the stretch may end well after it.
            length_s = stretch[1] - stretch[0] + _LONGEST_TRIAL_S
            numbers = self._run.numbers_around(stretch[0], length_s)
            in_background(
                self,
                lambda: count(numbers),
                lambda causes: self._list(causes, wanted),
                self._run.failed.emit,
                lambda _: None,
            )

    def _list(self, causes: Causes, wanted: object, when_empty: str = _NO_CAUSES) -> None:
        if wanted is self._counted:
            self.when_empty = when_empty
            self.replace(causes.ranked(), identity=lambda cause: cause.label)
