"""The strategy that a request asks for."""

from gpumon.backend.context import RunContext
from gpumon.search.grid import Grid, Shard
from gpumon.search.strategy import Strategy


def strategy_for(context: RunContext) -> Strategy:
    request = context.request
    is_shard = request.parts and not request.job
    return Grid(request.trials, Shard(request.part or 0, request.parts or 1) if is_shard else None)
