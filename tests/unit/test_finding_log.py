"""When a finding is recorded again."""

from gpumon.findings.kinds import finding
from gpumon.findings.log import FindingLog
from gpumon.findings.words.host import OomKill
from gpumon.findings.words.jobs import NoProbe
from gpumon.protocol.events import Found, Notice
from gpumon.state.findings import Findings


def killed(count):
    return finding("Host", OomKill(count, None, None, False))


def test_a_change_waits_its_turn_but_not_past_the_end_of_the_run():
    events, alerts = [], []
    log = FindingLog(lambda: 1.0, events.append, Findings(), alerts.append)

    def post(kills, is_last=False):
        log.update([killed(kills)], is_last)
        return [event.evidence["kills"] for event in events if isinstance(event, Found)]

    assert post(1) == post(2) == [1]
    assert post(2, is_last=True) == post(2, is_last=True) == [1, 2]
    assert len(alerts) == 1 == sum(isinstance(event, Notice) for event in events)


def test_an_update_withdraws_only_its_own_findings_and_with_their_latest_figures():
    known = Findings()
    log = FindingLog(lambda: 1.0, lambda event: None, known)
    log.post(finding("Probe", NoProbe()))
    for current in ([killed(1)], [killed(2)], []):
        log.update(current)
    over = known["oom_kill", "Host"].found
    assert not over.active and over.evidence["kills"] == 2
    assert known["sensor", "Probe"].found.active
