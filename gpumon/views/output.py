"""What to say beside a run's output: why there is none, or what it lacks."""

from gpumon.state.run import RunState


def gaps(state: RunState) -> str:
    """What gpumon could not read of an attached job's output. Empty if it read all."""
    unread = (each for each in state.log.notices if (each.kind, each.code) == ("log", "unread"))
    return " ".join([*dict.fromkeys(each.message for each in unread)][:3])


def why_empty(state: RunState, is_copy: bool = False) -> str:
    """For a run with no output. ``is_copy`` is the source's."""
    codes = {each.code for each in state.log.notices if each.kind == "log"}
    if "unread" in codes and "reading" not in codes:
        return gaps(state)
    if None in codes:
        return "An earlier release of gpumon attached to this job, and kept none of its output."
    if is_copy:
        return "This archive holds no output. `gpumon export --with-output` includes any."
    if not state.is_live:
        return f"No output was recorded. {gaps(state)}".strip()
    return f"No output so far. {gaps(state)}".strip()
