"""What the pool does about each message from a worker."""

from gpumon.backend import policy
from gpumon.backend.policy import QUIET, Ending
from gpumon.backend.sampling.allocators import Allocators
from gpumon.backend.sweep import messages
from gpumon.backend.sweep.pool import Pool
from gpumon.backend.sweep.worker import Worker
from gpumon.errors import InputError
from gpumon.findings.kinds import finding
from gpumon.findings.words.jobs import FailedHook

_READING_PATIENCE_S = 0.5
_FIRST_READING_PATIENCE_S = 5.0
_POISONED = Ending("planned", "its GPU context was poisoned")
_SPOILED = Ending("planned", "a graph capture failed")


def handle(pool: Pool, worker: Worker, message: messages.FromWorker | None) -> None:
    if pool.is_closed and isinstance(message, messages.Result) and message.failure:
        return  # Slurm's SIGTERM reaches its compiler too
    if isinstance(message, Allocators):
        worker.allocators = message.devices
        return
    if isinstance(message, messages.Misfit):
        facts = FailedHook(message.hook, message.version, message.problem)
        pool.findings.post(finding(f"Hook {facts.hook}", facts))
        return
    if isinstance(message, messages.Variable):
        pool.recorder.secrets.learn_variables({message.name: message.value})
        if message.waits:
            worker.link.send(messages.Granted())
        return
    if worker.job and type(message) is messages.ANSWER_TO[type(worker.job.task)]:
        assert isinstance(message, messages.Answer)
        _on_answer(pool, worker, message)
        pool.note_idle(worker)
    elif worker.ending:
        return
    elif isinstance(message, messages.Want):
        _on_want(pool, worker, message)
    elif isinstance(message, messages.Resting) and worker.tenant:
        _on_rest(pool, worker, message)
    elif isinstance(message, messages.Running):
        _on_running(pool, worker, message)
    elif isinstance(message, messages.Scouted) and not worker.card:
        pool.plan.scouted = message
        for scout in pool.workers:
            if scout.card is None and not scout.ending:
                pool.end(scout, QUIET)
    elif isinstance(message, messages.Ready) and not worker.ready:
        _on_ready(pool, worker, message)
    elif isinstance(message, messages.NoContext) and worker.card:
        pool.cards.note_refused(worker.card, worker.pid, message.message, message.lacks_memory)
        pool.end(worker, QUIET)
    elif isinstance(message, messages.Refused):
        _on_refused(pool, worker, message)
    else:
        pool.end(worker, Ending("refused", "wrote something else to its pipe"))
    pool.step_soon()


def _on_refused(pool: Pool, worker: Worker, refused: messages.Refused) -> None:
    if pool.excuses.grant(worker, worker.job, refused.message):
        pool.end(worker, QUIET)
    elif refused.bad_input and (worker.ready or pool.plan.first is None):
        raise InputError(refused.message)
    else:
        pool.end(worker, Ending("refused", refused.message))


def _on_want(pool: Pool, worker: Worker, want: messages.Want) -> None:
    if want.access == "none":
        pool.device_queue.leave(worker)
    elif want.access == "context":
        worker.is_loaded = True
        worker.stop_clock()
        if not worker.number:
            pool.announce(worker, "ready")
    else:
        pool.device_queue.ask(worker, exclusive=want.access == "exclusive")
        worker.timed_s = pool.recorder.now()


def _on_rest(pool: Pool, worker: Worker, rest: messages.Resting) -> None:
    """The driver is read while the worker holds still, so that its caps act on a true figure."""

    def go_on() -> None:
        if worker in pool.workers and not worker.ending:
            pool.gpu_guard.note_driver(worker)
            worker.start_clock()
            worker.link.send(messages.Granted())

    assert worker.gpu
    pool.gpu_guard.note_rest(worker, rest, pool.workers)
    pool.device_queue.leave(worker)
    worker.stop_clock()
    patience_s = _READING_PATIENCE_S if pool.plan.first else _FIRST_READING_PATIENCE_S
    pool.gpus.after_reading(worker.gpu, go_on, patience_s)


def _on_running(pool: Pool, worker: Worker, running: messages.Running) -> None:
    worker.turn_to(running.finalist)
    pool.results.note_turns(worker, running)
    worker.note_rest()
    ending = policy.over_cap(pool.limits, worker.usage(pool.limits))
    if running.finalist is not None:
        ending = ending or pool.gpu_guard.reason_to_retire(worker)
    if ending:
        pool.end(worker, ending)


def _on_ready(pool: Pool, worker: Worker, ready: messages.Ready) -> None:
    pool.device_queue.leave(worker)
    if problem := pool.plan.admit(ready):
        pool.end(worker, Ending("refused", problem))
        return
    if worker.card:
        pool.cards.note_opened(worker.card)
    pool.note_ready(worker)


def _on_answer(pool: Pool, worker: Worker, answer: messages.Answer) -> None:
    job, is_traced, worker.job = worker.job, worker.is_traced, None
    assert job
    pool.device_queue.leave(worker)
    failure = answer.failure if isinstance(answer, messages.Result) else None
    if failure and failure.status == "failed" and pool.excuses.grant(worker, job, failure.error):
        pool.results.schedule.give_back(job)
        worker.retire = QUIET  # a library that was refused its threads may never ask again
        return
    pool.excuses.note_progress(job)
    if is_traced:
        assert isinstance(answer, messages.Measured)
        pool.plan.note_loaded(answer.loaded)
        pool.traced.set_aside(job)
    else:
        pool.results.answered(worker, job, answer)
    if worker.tenant:
        worker.tenant.sharers = None
    if isinstance(answer, messages.Result):
        worker.tasks += 1
        worker.note_rest()
        worker.warm_bytes = worker.warm_bytes or worker.rest_bytes
        if answer.poisoned or answer.spoiled:
            worker.retire = _POISONED if answer.poisoned else _SPOILED
            pool.has_lost_workers = True
