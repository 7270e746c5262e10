"""Reports a job's tuning to gpumon, from inside the job.

Only this module and those that it imports load at start-up, and they keep to built-in modules.
Each of the others loads when the job imports the library that it hooks.
"""

import os

# The job's module, the hook's name, and the probe's function that is given the job's module.
_HOOKS = [
    ("concurrent.futures.process", "executor", "pools.hooks:hook_executor"),
    ("joblib._parallel_backends", "joblib", "pools.hooks:hook_joblib"),
    ("joblib.externals.loky.process_executor", "loky", "pools.hooks:hook_loky"),
    ("loky.process_executor", "loky", "pools.hooks:hook_loky"),
    ("multiprocessing.pool", "pool", "pools.hooks:hook_pool"),
    ("multiprocessing.popen_forkserver", "forkserver", "cuda:hook_forkserver"),
    ("tinygrad.codegen.opt.search", "tinygrad", "tinygrad_tuner:hook"),
    ("torch", "cuda", "cuda:hook"),
    ("torch._dynamo.callback", "compiles", "compiles:hook"),
    ("torch._inductor.autotune_process", "inductor", "inductor_tuner:hook_subprocesses"),
    ("torch._inductor.compile_worker.subproc_pool", "inductor_pool", "inductor_pool:hook"),
    ("torch._inductor.runtime.triton_heuristics", "inductor_pointwise", "inductor_pointwise:hook"),
    ("torch._inductor.select_algorithm", "inductor", "inductor_tuner:hook"),
    ("torch._inductor.select_algorithm", "inductor_precompile", "inductor_tuner:hook_precompile"),
    ("triton", "triton", "triton_tuner:hook"),
    ("triton", "triton_winners", "winners_hook:hook"),
]
_TO_TUNE = [
    ("triton", "triton_workers", "triton_workers:hook"),
    ("triton", "triton_space", "triton_space:hook"),
    ("triton.runtime.interpreter", "triton_space", "triton_space:hook_interpreter"),
]
# A hook whose module has moved would never be placed, so these are searched once they are imported.
_PACKAGES = ("joblib", "tinygrad", "torch._dynamo", "torch._inductor")


def install() -> None:
    # Not at the top, since gpumon imports `winners`, also off Linux.
    from . import channel, doorbell, environment, imports

    if channel.begin():
        try:
            imports.watch(_HOOKS + _TO_TUNE * ("GPUMON_TUNE" in os.environ), _PACKAGES)
            environment.watch()
            doorbell.install()
        except Exception as error:
            channel.warn("probe", f"The probe did not start in full: {error!r}")
