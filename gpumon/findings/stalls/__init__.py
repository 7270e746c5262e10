"""A candidate, a job, or a part of one that stands still.

A stall is an alarm if nothing that we can see would end it. If a timeout, a timer or a client
might, or the job goes on all the same, it is a note.
"""
