"""How a run ended, and the alarm for one that ended badly."""

from gpumon.findings.words.facts import FindingFacts, Tense, Wording
from gpumon.protocol.endings import RunEnding, Survivor
from gpumon.protocol.events import Found
from gpumon.units import format_size

_MAX_LISTED = 3
_PLAIN = {
    "finished": "The run finished.",
    "stopped": "The run was stopped.",
    "lost": "The backend died.",
    "detached": "gpumon detached, and the job was left as it was.",
}


def _listed(phrases: list[str]) -> str:
    more = len(phrases) - _MAX_LISTED
    return "; ".join(phrases[:_MAX_LISTED]) + (f"; and {more:,} more" if more > 0 else "")


def _holders(survivors: tuple[Survivor, ...]) -> str:
    return _listed([f"{p.name} (PID {p.pid}), {format_size(p.gpu_bytes)}" for p in survivors])


def _what(ending: RunEnding) -> str:
    if ending.reason:
        return ending.reason
    if ending.cause == "oom_kill":
        return "The kernel's OOM killer ended the job with SIGKILL."
    if ending.signal and ending.exit_code:
        return f"The job exited with code {ending.exit_code}, as a shell does for {ending.signal}."
    if ending.signal:
        return f"The job was killed by {ending.signal}."
    if ending.exit_code:
        return f"The job exited with code {ending.exit_code}."
    return _PLAIN.get(ending.cause, "The run ended.")


def describe(ending: RunEnding) -> str:
    sentences = [_what(ending)]
    if ending.cause == "failed":  # gpumon knows why, and the rest has no bearing
        return sentences[0]
    if said := ending.exception or ending.last_line:
        sentences.append(f"Its last {'exception' if ending.exception else 'line'} was `{said}`.")
    if ending.in_flight:
        sentences.append(f"In flight: {_listed([*ending.in_flight])}.")
    if ending.last_step is not None:
        sentences.append(f"Its last step was {ending.last_step:,}.")
    if ending.total_bytes:
        limit = f" of its {format_size(ending.limit_bytes)} limit" if ending.limit_bytes else ""
        sentences.append(f"It held {format_size(ending.total_bytes)}{limit}.")
    if ending.survivors:
        sentences.append(f"Left running, with GPU memory: {_holders(ending.survivors)}.")
    return " ".join(sentences)


class Died(FindingFacts, frozen=True, tag="died"):
    ending: RunEnding

    def words(self, found: Found, tense: Tense) -> Wording:
        return Wording(describe(self.ending), "")


class LeftOnGpu(FindingFacts, frozen=True, tag="left_on_gpu"):
    survivors: tuple[Survivor, ...]

    def words(self, found: Found, tense: Tense) -> Wording:
        pids = " ".join(str(each.pid) for each in self.survivors)
        return Wording(
            f"The job ended, and left processes that hold GPU memory: {_holders(self.survivors)}.",
            f"If they are still there, free the GPU with: kill {pids}",
        )
