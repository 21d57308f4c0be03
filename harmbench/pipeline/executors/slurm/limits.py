"""What a cluster allows, read from SLURM itself."""

import getpass
import math
import re
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from harmbench.errors import UserError
from harmbench.pipeline.executors.slurm import client


def minutes_of(time: str) -> int | None:
    """A SLURM time, such as 90, 12:00:00 or 2-12, rounded up. None for UNLIMITED and the like."""
    if not (found := re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", time)):
        return None
    parts = list(map(int, found[2].split(":")))
    # Without days, one or two numbers start at the minutes.
    hours, minutes, seconds, *_ = [*([] if found[1] or len(parts) == 3 else [0]), *parts, 0, 0]
    return (int(found[1] or 0) * 24 + hours) * 60 + minutes + math.ceil(seconds / 60) or None


def _fields(line: str) -> dict[str, str]:
    return dict(word.split("=", 1) for word in line.split() if "=" in word)


class Node(NamedTuple):
    cores: int
    megabytes: int
    gpus: int


def _nodes_of(partition: str, cluster: str | None) -> list[Node]:
    try:
        wanted = ("--noheader", "--Node", f"--partition={partition}", "--format=%c|%m|%G")
        lines = client.run("sinfo", *wanted, cluster=cluster)
    except UserError:  # a site may hide its nodes
        return []
    return [
        Node(
            int(cores),
            int(megabytes),
            sum(map(int, re.findall(r"\bgpu(?::[^:,(]+)?:(\d+)(?=$|[,(\s])", gres))),
        )
        for cores, megabytes, gres in re.findall(r"^(\d+)\+?\|(\d+)\+?\|(.*)$", lines, re.MULTILINE)
    ]


@dataclass(frozen=True)
class Partition:
    """A field that is None or empty is not known, or has no limit."""

    name: str | None = None
    max_minutes: int | None = None
    max_megabytes: int | None = None
    qos: str | None = None
    nodes: list[Node] = field(default_factory=list)
    # The site's own DefCpuPerGPU and DefMemPerGPU.
    defaults_per_gpu: str = ""


class Room(NamedTuple):
    jobs: int
    # The limit that leaves no more.
    limit: str


class _AccountLimits(NamedTuple):
    jobs: list[str]
    times: list[str]


class Cluster:
    """One cluster, as one account and QOS meet it."""

    def __init__(
        self, account: str | None = None, qos: str | None = None, name: str | None = None
    ) -> None:
        self._name = name
        self._account = account
        self._qos = qos
        self._partitions: dict[str | None, Partition] = {}

    @cached_property
    def _config(self) -> dict[str, str]:
        lines = client.run("scontrol", "show", "config", cluster=self._name).splitlines()
        return {
            name.strip(): value.strip() for name, _, value in (line.partition("=") for line in lines)
        }

    @cached_property
    def max_array_size(self) -> int:
        return client.max_array_size(self._name)

    def partition(self, names: str | None) -> Partition:
        """None means the default one. Of a list, the least of each limit holds."""
        if names not in self._partitions:
            self._partitions[names] = self._read_partition(names)
        return self._partitions[names]

    def _read_partition(self, names: str | None) -> Partition:
        lines = client.run("scontrol", "--all", "--oneliner", "show", "partition", cluster=self._name)
        listed = map(_fields, lines.splitlines())
        chosen = [
            one
            for one in listed
            if (one.get("PartitionName") in names.split(",") if names else one.get("Default") == "YES")
        ]
        if not chosen:  # sbatch will have its say
            return Partition(names)
        name = ",".join(one["PartitionName"] for one in chosen)
        qos = next((one["QoS"] for one in chosen if one.get("QoS", "N/A") != "N/A"), None)
        times = [one.get("MaxTime", "") for one in chosen] + self._account_limits(name, qos).times
        memory = [
            int(one["MaxMemPerNode"]) for one in chosen if one.get("MaxMemPerNode", "").isdecimal()
        ]
        return Partition(
            name=name,
            max_minutes=min(filter(None, map(minutes_of, times)), default=None),
            max_megabytes=min(filter(None, memory), default=None),
            qos=qos,
            nodes=_nodes_of(name, self._name),
            defaults_per_gpu=" ".join([*map(str, chosen), str(self._config.get("JobDefaults"))]),
        )

    def _account_limits(self, partition: str | None, partition_qos: str | None) -> _AccountLimits:
        """Those of each QOS that applies. The user's association counts only where no QOS sets that limit."""
        if not re.search("limits|qos|safe|all", self._config.get("AccountingStorageEnforce", "")):
            return _AccountLimits([], [])

        def table(*words: str) -> list[list[str]]:
            return [
                line.split("|") for line in client.run("sacctmgr", "-nP", "show", *words).splitlines()
            ]

        user = getpass.getuser()
        try:
            account = self._account or "".join(
                row[0] for row in table("user", user, "format=DefaultAccount")[:1]
            )
            where = [f"user={user}", f"account={account}", f"cluster={self._config.get('ClusterName')}"]
            rows = table("assoc", "where", *where, "format=MaxSubmit,MaxWall,Partition,DefaultQOS")
            own = [row for row in rows if row[2] in ("", *(partition or "").split(","))]
            names = {self._qos or next((row[3] for row in own if row[3]), "normal"), partition_qos}
            of_qos = [
                row
                for row in table("qos", "format=MaxSubmitJobsPerUser,MaxWall,Name")
                if row[2] in names
            ]
        except UserError:  # a site may hide them. A refusal then has the jobs packed more tightly.
            return _AccountLimits([], [])

        def column(index: int) -> list[str]:
            return [row[index] for row in of_qos if row[index]] or [
                row[index] for row in own if row[index]
            ]

        return _AccountLimits(jobs=column(0), times=column(1))

    def room(self, partition_names: str | None) -> Room | None:
        """How many more jobs can be queued now. Each task of an array counts."""
        rooms, partition = [], self.partition(partition_names)
        if (most := self._config.get("MaxJobCount", "")).isdecimal():
            # Those that ended in the last few minutes still count.
            wanted = ("--all", "--noheader", "--array", "--states=all", "--format=%i")
            known = re.findall(r"^\d", client.run("squeue", *wanted, cluster=self._name), re.MULTILINE)
            rooms.append(Room(int(most) - 1 - len(known), f"MaxJobCount is {most}"))
        if own := [
            int(jobs)
            for jobs in self._account_limits(partition.name, partition.qos).jobs
            if jobs.isdecimal()
        ]:
            active = sum(job.is_active for job in client.read_jobs(self._name).values())
            rooms.append(Room(min(own) - active, f"your MaxSubmitJobs is {min(own)}"))
        return min(rooms, default=None)
