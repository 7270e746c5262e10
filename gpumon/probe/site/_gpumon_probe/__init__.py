"""Reports a job's tuning to gpumon, from inside the job.

Only this module and those that it imports load at start-up, and they keep to built-in modules.
Each of the others loads when the job imports the library that it hooks.
"""

from . import channel, environment, imports

# The job's module: the probe's module, and the function there that is given the job's module.
_HOOKS = {
    "concurrent.futures.process": ("pools.hooks", "hook_executor"),
    "joblib._parallel_backends": ("pools.hooks", "hook_joblib"),
    "joblib.externals.loky.process_executor": ("pools.hooks", "hook_loky"),
    "loky.process_executor": ("pools.hooks", "hook_loky"),
    "multiprocessing.pool": ("pools.hooks", "hook_pool"),
    "multiprocessing.popen_forkserver": ("cuda", "hook_forkserver"),
    "tinygrad": ("tinygrad_tuner", "check_layout"),
    "tinygrad.codegen.opt.search": ("tinygrad_tuner", "hook"),
    "torch": ("cuda", "hook"),
    "torch._dynamo.callback": ("compiles", "hook"),
    "torch._inductor.autotune_process": ("inductor_tuner", "hook_subprocesses"),
    "torch._inductor.compile_worker.subproc_pool": ("inductor_pool", "hook"),
    "torch._inductor.runtime.triton_heuristics": ("inductor_pointwise", "hook"),
    "torch._inductor.select_algorithm": ("inductor_tuner", "hook"),
    "triton": ("triton_tuner", "hook"),
}


def install() -> None:
    if channel.begin():
        imports.watch(_HOOKS)
        environment.watch()
