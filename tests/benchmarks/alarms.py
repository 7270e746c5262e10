"""Alarms on recordings of real programs, at limits of 2, 4 and 16 times the healthy peak."""

from alarm_scores import FACTORS, at_factor, recordings


def _listed(names):
    return f" ({', '.join(names)})" if names else ""


def _healthy(group, factor):
    runs = [(each.name, at_factor(each, factor)) for each in group]
    alarmed = [f"{name} at {run.alarms_s[0]:.0f} s" for name, run in runs if run.alarms_s]
    noted = sum(bool(run.findings) for _, run in runs)
    return (
        f"{len(alarmed)} of {len(group)} healthy alarmed{_listed(alarmed)}; {noted} had a finding"
    )


def _leaking(group, factor):
    runs = [(each, at_factor(each, factor)) for each in group]
    shares = {each.name: run.share_left(each.onset_s) for each, run in runs if run.reached_s}
    spans_s = {each.name: run.reached_s - each.onset_s for each, run in runs if run.reached_s}
    late = [f"{name}, there in {spans_s[name]:.0f} s" for name in shares if shares[name] < 0.5]
    least = f", the least with {min(shares.values()):.0%}" if shares else ""
    yield (
        f"{len(shares) - len(late)} of {len(shares)} that reached the limit alarmed with half the "
        f"time left{least}{_listed(late)}"
    )
    if short := [(each.name, run) for each, run in runs if not run.reached_s]:
        silent = [name for name, run in short if not run.alarms_s]
        yield f"{len(silent)} of {len(short)} that ended short of it had no alarm{_listed(silent)}"
    yield f"at most {max(len(run.alarms_s) for _, run in runs)} alarms for one leaking job"


def run(folder):
    everything = recordings()
    for title, is_held_back in (("tuning", False), ("held back", True)):
        group = [each for each in everything if each.is_held_back == is_held_back]
        for factor in FACTORS if group else ():
            yield f"{title}, limit {factor} times the healthy peak"
            yield f"  {_healthy([each for each in group if each.onset_s is None], factor)}"
            for line in _leaking([each for each in group if each.onset_s is not None], factor):
                yield f"  {line}"
