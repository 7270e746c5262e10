"""When a finding is recorded again."""

from types import SimpleNamespace

from gpumon.backend.board import Board
from gpumon.protocol.events import Found
from gpumon.state.findings import Findings


def test_a_change_waits_its_turn_but_not_past_the_end_of_the_run():
    events, alerts = [], []
    board = Board(SimpleNamespace(now=lambda: 1.0, record=events.append), Findings(), alerts.append)

    def post(kills, is_last=False):
        found = Found(0, "oom_kill", "Host", "", "", evidence={"kills": kills})
        board.replace(("oom_kill",), [found], is_last)
        return [event.evidence["kills"] for event in events if isinstance(event, Found)]

    assert post(1) == post(2) == [1]
    assert post(2, is_last=True) == post(2, is_last=True) == [1, 2]
    assert len(alerts) == 1
