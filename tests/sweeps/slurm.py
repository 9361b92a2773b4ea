"""A private Slurm of two nodes on loopback, from Debian's slurmctld, slurmd and munge."""

import getpass
import os
import shutil
import socket
import subprocess
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

CONFIG = """
ClusterName=private
SlurmctldHost=localhost(127.0.0.1)
SlurmctldPort={ports[0]}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser={user}
SlurmdUser={user}
AuthInfo=socket={home}/munge.socket,cred_expire=10
StateSaveLocation={home}/state
SlurmdSpoolDir={home}/spool-%n
SlurmctldPidFile={home}/slurmctld.pid
SlurmdPidFile={home}/slurmd-%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
ReturnToService=2
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
NodeName=one NodeHostname=localhost NodeAddr=127.0.0.1 Port={ports[1]} CPUs=1
NodeName=two NodeHostname=localhost NodeAddr=127.0.0.1 Port={ports[2]} CPUs=1
PartitionName=normal Nodes=one,two Default=YES PriorityTier=1
PartitionName=urgent Nodes=one,two PriorityTier=2
"""


def obstacle():
    """Why it can't be started here, if it can't."""
    if missing := [name for name in ("slurmctld", "slurmd", "munged") if not shutil.which(name)]:
        return f"needs {', '.join(missing)}"
    if os.geteuid():
        return "slurmd needs root"
    # Slurm's programs listen on the address of the host's name.
    if not socket.gethostbyname(socket.gethostname()).startswith("127."):
        return "the host's name is not a loopback address"
    return None


class Cluster:
    def __init__(self, config):
        self.environment = {"SLURM_CONF": str(config), "GLOO_SOCKET_IFNAME": "lo"}

    def __call__(self, *command):
        environment = {**os.environ, **self.environment}
        return subprocess.run(command, env=environment, capture_output=True, text=True).stdout

    def wait_until(self, condition):
        deadline = time.monotonic() + 120
        while not condition():
            assert time.monotonic() < deadline, self("sinfo") + self("squeue")
            time.sleep(0.3)

    def is_empty(self):
        return not self("squeue", "--noheader")


def _free_ports(count):
    with ExitStack() as stack:
        servers = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [server.getsockname()[1] for server in servers]


@contextmanager
def started():
    with ExitStack() as stack:
        home = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="slurm")))
        home.chmod(0o755)
        (home / "key").write_bytes(os.urandom(128))
        (home / "key").chmod(0o600)
        config = home / "slurm.conf"
        config.write_text(CONFIG.format(home=home, user=getpass.getuser(), ports=_free_ports(3)))
        cluster = Cluster(config)

        def daemon(*command):
            process = subprocess.Popen(command, env={**os.environ, **cluster.environment})
            stack.callback(process.wait)
            stack.callback(process.terminate)

        files = {
            "socket": "munge.socket",
            "key-file": "key",
            "pid-file": "pid",
            "seed-file": "seed",
        }
        daemon("munged", "--foreground", *(f"--{k}={home / name}" for k, name in files.items()))
        cluster.wait_until((home / "munge.socket").exists)
        daemon("slurmctld", "-D", "-c")
        for node in ("one", "two"):
            daemon("slurmd", "-D", "-N", node)
        cluster.wait_until(lambda: cluster("sinfo", "-hp", "normal", "-o", "%D %t") == "2 idle\n")
        try:
            yield cluster
        finally:
            cluster("scancel", "--partition=normal")
            cluster.wait_until(cluster.is_empty)
