"""The headless process that owns a run: its workers, sampling, limits and journal.

It imports neither Qt, nor torch, nor the user's spec, so it cannot leak, crash or hang with them.
Everything happens on one asyncio loop, in plain callbacks.
"""
