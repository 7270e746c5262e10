"""Another process's Python stacks, read from its memory.

The process is neither signalled nor stopped, and runs no code for it. So it cannot be harmed, and
it does not matter who holds the GIL. It may change while it is read, which loses a stack.
"""
