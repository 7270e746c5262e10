"""What each memory series last looked like."""

from collections import UserDict
from collections.abc import Sequence

from gpumon.protocol import metrics
from gpumon.protocol.events import Event, Judged
from gpumon.protocol.records import Verdict


class LatestVerdicts(UserDict[tuple[str, str], Verdict]):
    """By metric and source."""

    def apply(self, event: Event) -> None:
        if isinstance(event, Judged):
            for metric, verdicts in event.verdicts.items():
                self.data.update({(metric, key): each for key, each in verdicts.items()})

    def trim(self, forgotten_processes: Sequence[str]) -> None:
        for source in forgotten_processes:
            for metric in metrics.JUDGED:
                self.data.pop((metric, source), None)
