"""The only code that signals another program's processes. Each is verified as it is signalled."""

import signal

from gpumon.backend.children import Children
from gpumon.sensors import signals
from gpumon.sensors.tree import Member, Tree

_MAX_ROUNDS = 8


def _send(member: Member, number: int) -> bool:
    return signals.send(member.pid, member.process.start_ticks, number)


class Signaller:
    def __init__(self, tree: Tree, children: Children) -> None:
        self._tree, self._children = tree, children
        self._stopped: list[Member] = []

    def pause(self) -> None:
        """Parents first, and again until none has started a child meanwhile."""
        for _ in range(_MAX_ROUNDS):
            members = self.everyone()
            # One that its owner had stopped is left out, so that it stays stopped afterwards.
            fresh = [m for m in members if m not in self._stopped and m.process.state not in "Tt"]
            if not fresh:
                return
            for member in fresh:
                self._children.tell_janitor(b"~", member.process)
                self._stopped.append(member)
                _send(member, signal.SIGSTOP)

    def release(self) -> None:
        while self._stopped:
            member = self._stopped.pop()
            _send(member, signal.SIGCONT)
            self._children.tell_janitor(b"-", member.process)

    def ask_all_to_end(self) -> None:
        for member in self.everyone():
            _send(member, signal.SIGTERM)

    def kill(self, members: list[Member]) -> None:
        for member in members:
            _send(member, signal.SIGKILL)

    def everyone(self) -> list[Member]:
        self._tree.read()
        return [each for each in self._tree.members.values() if not self._children.owns(each)]
