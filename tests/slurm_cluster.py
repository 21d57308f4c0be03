"""Starts a private one-node SLURM on loopback."""

import os
import shutil
import socket
import stat
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

from helpers import free_port, wait_until

MAX_ARRAY_SIZE = 4

CONF = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={controller_port}
SlurmdPort={node_port}
SlurmUser=root
AuthInfo=socket={folder}/munge.sock,cred_expire=5
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1
MaxArraySize={max_array_size}
GresTypes=gpu
NodeName={host} NodeAddr=127.0.0.1 CPUs=8 RealMemory=16000 Gres=gpu:4
PartitionName=main Nodes=ALL Default=YES
PartitionName=closed Nodes=ALL State=DOWN
PartitionName=short Nodes=ALL MaxTime=1
{more}
"""


def why_unavailable():
    if not all(map(shutil.which, ["slurmctld", "slurmd", "sbatch", "munged", "mungekey"])):
        return "SLURM is not installed (Debian: slurmctld slurmd slurm-client munge)"
    return None if os.geteuid() == 0 else "a test SLURM with fake GPUs needs root"


def output_of(*command, **options):
    return subprocess.run(command, capture_output=True, text=True, **options).stdout.strip()


def queue(fields="%i", states="PENDING,RUNNING,COMPLETING"):
    return output_of("squeue", "-h", "-r", "-t", states, "-o", fields, check=True).splitlines()


def drain():
    wait_until(lambda: not queue(), seconds=300)


@contextmanager
def running(more=""):
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="slurm")))
        folder.chmod(0o755)
        for name in ("state", "spool"):
            (folder / name).mkdir()
        for number in range(4):
            os.mknod(folder / f"gpu{number}", stat.S_IFCHR | 0o666, os.makedev(1, 3))
        (folder / "gres.conf").write_text(f"Name=gpu File={folder}/gpu[0-3]\n")
        conf = folder / "slurm.conf"
        ports = {"controller_port": free_port(), "node_port": free_port()}
        host = socket.gethostname().partition(".")[0]
        conf.write_text(CONF.format(host=host, folder=folder, max_array_size=MAX_ARRAY_SIZE, more=more, **ports))
        environment = os.environ | {"SLURM_CONF": str(conf)}
        log = stack.enter_context((folder / "daemons.log").open("w"))

        def start(*command):
            daemon = subprocess.Popen(command, env=environment, stdout=log, stderr=log, cwd=folder)
            stack.callback(daemon.wait)
            stack.callback(daemon.terminate)

        subprocess.run(["mungekey", "-c", "-k", folder / "munge.key"], check=True)
        files = {"key-file": "munge.key", "socket": "munge.sock", "pid-file": "munge.pid", "seed-file": "munge.seed"}
        start("munged", "--foreground", "--force", *(f"--{flag}={folder / name}" for flag, name in files.items()))
        wait_until((folder / "munge.sock").exists, seconds=30)
        start("slurmctld", "-D")
        start("slurmd", "-D")
        wait_until(lambda: output_of("sinfo", "-h", "-p", "main", "-o", "%T", env=environment) == "idle", seconds=60)
        yield conf
