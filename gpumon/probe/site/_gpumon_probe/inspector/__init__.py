"""Finds the lines whose allocations pile up, in a sweep's worker or in a process of a job.

The process only records (``window``). Another one works out what that means (``reading``), so the
job pays nothing for it, and a process that was killed meanwhile still gives its answer.

They meet gpumon in a folder:

``order``
    Written by gpumon, which takes it away to end the window early.
``log``
    JSON lines from the process: what it traces with, each sample, and how it ended.
``capture``
    memray's file.
``done``
    Made by the process, once nothing of the tracers is left in it.
"""
