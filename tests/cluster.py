"""A real Slurm cluster of two nodes on loopback, with its own key, folder and ports."""

import contextlib
import getpass
import os
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

from support import wait_for

NODES = ("n1", "n2")
_PATH = os.pathsep.join([os.environ.get("PATH", ""), "/usr/sbin"])
_PROGRAMS = ("munged", "slurmctld", "slurmd", "sbatch", "srun", "squeue", "scontrol", "scancel")
_CONFIGURATION = """\
ClusterName=gpumon
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmUser={user}
SlurmdUser={user}
AuthType=auth/munge
AuthInfo=socket={folder}/munge.socket
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdLogFile={folder}/slurmd-%n.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/linear
SchedulerType=sched/builtin
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0,sched_interval=1
SlurmdParameters=config_overrides
PreemptType=preempt/partition_prio
PreemptMode=CANCEL
ReturnToService=2
NodeName=n1 NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[1]} CPUs=1
NodeName=n2 NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[2]} CPUs=1
PartitionName=main Nodes=ALL Default=YES State=UP PriorityTier=1
PartitionName=urgent Nodes=ALL State=UP PriorityTier=2
"""


def missing():
    return [name for name in _PROGRAMS if not shutil.which(name, path=_PATH)]


def _free_ports(count):
    with contextlib.ExitStack() as stack:
        sockets = [stack.enter_context(socket.socket()) for _ in range(count)]
        for each in sockets:
            each.bind(("127.0.0.1", 0))
        return [each.getsockname()[1] for each in sockets]


class Cluster:
    def __init__(self, folder):
        self.folder = folder
        self.variables = {"SLURM_CONF": str(folder / "slurm.conf")}
        self._daemons = []

    def start(self):
        folder, key = self.folder, self.folder / "munge.key"
        key.touch(0o600)
        key.write_bytes(os.urandom(128))
        host, user = socket.gethostname().partition(".")[0], getpass.getuser()
        text = _CONFIGURATION.format(folder=folder, host=host, user=user, ports=_free_ports(3))
        (folder / "slurm.conf").write_text(text)
        for name in ("state", *(f"spool-{node}" for node in NODES)):
            (folder / name).mkdir()
        files = (f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed", "log"))
        self._start("munged", "--foreground", "--force", f"--socket={folder}/munge.socket", *files)
        wait_for((folder / "munge.socket").exists)
        self._start("slurmctld", "-D")
        wait_for(lambda: "Running as primary" in self._log("slurmctld"))
        for node in NODES:
            self._start("slurmd", "-D", "-N", node)
        wait_for(
            lambda: self("sinfo", "-h", "-N", "-p", "main", "-o", "%t").split() == ["idle"] * 2
        )

    def stop(self):
        try:
            if len(self._daemons) > 1:
                self("scancel", f"--user={getpass.getuser()}")
                wait_for(lambda: not self("squeue", "-h"))
        finally:
            for daemon in reversed(self._daemons):
                daemon.kill()
                daemon.wait()

    def __call__(self, *command):
        done = subprocess.run(
            list(map(str, command)),
            env=os.environ | self.variables,
            capture_output=True,
            text=True,
            timeout=60,
        )
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    def hurry(self, job):
        """Slurm makes a requeued job wait two minutes, until its old credentials expire.

        A node refuses new ones from the very second in which it revoked those.
        """
        wait_for(lambda: self("squeue", "-h", "-j", job, "-o", "%T") == "PENDING")
        self("scontrol", "update", f"JobId={job}", "StartTime=now+2")

    def _log(self, name):
        for daemon in self._daemons:
            assert daemon.poll() is None, (self.folder / "daemons.log").read_text()
        path = self.folder / f"{name}.log"
        return path.read_text() if path.exists() else ""

    def _start(self, program, *arguments):
        with (self.folder / "daemons.log").open("ab") as log:
            command = [shutil.which(program, path=_PATH), *arguments]
            environment = os.environ | self.variables
            self._daemons.append(
                subprocess.Popen(
                    command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=environment
                )
            )


@contextlib.contextmanager
def running():
    with tempfile.TemporaryDirectory(prefix="slurm-", dir="/tmp") as folder:  # short, for sockets
        cluster = Cluster(Path(folder))
        try:
            cluster.start()
            yield cluster
        finally:
            cluster.stop()
