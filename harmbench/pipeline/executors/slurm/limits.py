"""Reads a cluster's limits on time, memory and queued jobs from SLURM."""

import getpass
import math
import re
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import NamedTuple

from harmbench.errors import UserError
from harmbench.pipeline.executors.slurm import client


def parse_minutes(time: str) -> int | None:
    """Convert a SLURM time, such as 90, 12:00:00 or 2-12, to minutes, rounding up.

    Return None if the time sets no limit, as with UNLIMITED or 0.
    """
    if not (match := re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", time)):
        return None
    parts = list(map(int, match[2].split(":")))
    # If there are no days, a time with one or two numbers starts with the minutes.
    hours, minutes, seconds, *_ = [*([] if match[1] or len(parts) == 3 else [0]), *parts, 0, 0]
    return (int(match[1] or 0) * 24 + hours) * 60 + minutes + math.ceil(seconds / 60) or None


def _parse_fields(line: str) -> dict[str, str]:
    """Parse a line of NAME=VALUE pairs that scontrol printed."""
    return dict(word.split("=", 1) for word in line.split() if "=" in word)


class Node(NamedTuple):
    cores: int
    megabytes: int
    gpus: int


def _read_nodes(partition: str, cluster: str | None) -> list[Node]:
    """Return the size of each node in the partition, or an empty list if sinfo fails."""
    try:
        flags = ("--noheader", "--Node", f"--partition={partition}", "--format=%c|%m|%G")
        lines = client.run("sinfo", *flags, cluster=cluster)
    except UserError:
        # A site may hide its nodes.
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
    """Holds a partition's limits. A field is None or empty if its value is unknown or there is no limit."""

    name: str | None = None
    max_minutes: int | None = None
    max_megabytes: int | None = None
    qos: str | None = None
    nodes: list[Node] = field(default_factory=list)
    # This text contains DefCpuPerGPU or DefMemPerGPU if the site sets that default.
    defaults_per_gpu: str = ""


class QueueCapacity(NamedTuple):
    """Says how many more jobs can be queued."""

    jobs: int
    # This describes the limit that determines the number, for use in messages.
    limit: str


class _AccountLimits(NamedTuple):
    jobs: list[str]
    times: list[str]


class Cluster:
    """Reads the limits of one cluster, as they apply to one account and QOS."""

    def __init__(
        self, account: str | None = None, qos: str | None = None, name: str | None = None
    ) -> None:
        self._name = name
        self._account = account
        self._qos = qos
        self.get_partition = cache(self._read_partition)

    @cached_property
    def _config(self) -> dict[str, str]:
        lines = client.run("scontrol", "show", "config", cluster=self._name).splitlines()
        return {
            name.strip(): value.strip() for name, _, value in (line.partition("=") for line in lines)
        }

    @cached_property
    def max_array_size(self) -> int:
        """The maximum number of tasks in an array, or 0 if the cluster has arrays turned off."""
        task_limits = re.findall(r"max_array_tasks=(\d+)", self._config.get("SchedulerParameters", ""))
        return min(map(int, [self._config.get("MaxArraySize", "0"), *task_limits]))

    def _read_partition(self, names: str | None) -> Partition:
        """Return the limits of a partition, or of the default partition if `names` is None.

        If `names` lists several partitions, separated by commas, the lowest value of each limit applies.
        """
        lines = client.run("scontrol", "--all", "--oneliner", "show", "partition", cluster=self._name)
        all_partitions = map(_parse_fields, lines.splitlines())
        selected = [
            fields
            for fields in all_partitions
            if (
                fields.get("PartitionName") in names.split(",")
                if names
                else fields.get("Default") == "YES"
            )
        ]
        # If the partition does not exist, sbatch reports that later.
        if not selected:
            return Partition(names)
        name = ",".join(fields["PartitionName"] for fields in selected)
        qos = next((fields["QoS"] for fields in selected if fields.get("QoS", "N/A") != "N/A"), None)
        times = [fields.get("MaxTime", "") for fields in selected] + self._read_account_limits(
            name, qos
        ).times
        memory_limits = [
            int(fields["MaxMemPerNode"])
            for fields in selected
            if fields.get("MaxMemPerNode", "").isdecimal()
        ]
        return Partition(
            name=name,
            max_minutes=min(filter(None, map(parse_minutes, times)), default=None),
            max_megabytes=min(filter(None, memory_limits), default=None),
            qos=qos,
            nodes=_read_nodes(name, self._name),
            defaults_per_gpu=" ".join([*map(str, selected), str(self._config.get("JobDefaults"))]),
        )

    def _read_account_limits(self, partition: str | None, partition_qos: str | None) -> _AccountLimits:
        """Return the job and time limits of each QOS that applies.

        A limit of the user's association counts only if no QOS sets that limit.
        """
        if not re.search("limits|qos|safe|all", self._config.get("AccountingStorageEnforce", "")):
            return _AccountLimits([], [])

        def read_table(*arguments: str) -> list[list[str]]:
            return [
                line.split("|")
                for line in client.run("sacctmgr", "-nP", "show", *arguments).splitlines()
            ]

        user = getpass.getuser()
        try:
            account = self._account or "".join(
                row[0] for row in read_table("user", user, "format=DefaultAccount")[:1]
            )
            where = [f"user={user}", f"account={account}", f"cluster={self._config.get('ClusterName')}"]
            rows = read_table("assoc", "where", *where, "format=MaxSubmit,MaxWall,Partition,DefaultQOS")
            association_rows = [row for row in rows if row[2] in ("", *(partition or "").split(","))]
            qos_names = {
                self._qos or next((row[3] for row in association_rows if row[3]), "normal"),
                partition_qos,
            }
            qos_rows = [
                row
                for row in read_table("qos", "format=MaxSubmitJobsPerUser,MaxWall,Name")
                if row[2] in qos_names
            ]
        except UserError:
            # A site may hide these tables. If sbatch then reports a full queue, the units are packed into fewer jobs.
            return _AccountLimits([], [])

        def pick_limits(index: int) -> list[str]:
            return [row[index] for row in qos_rows if row[index]] or [
                row[index] for row in association_rows if row[index]
            ]

        return _AccountLimits(jobs=pick_limits(0), times=pick_limits(1))

    def read_capacity(self, partition_names: str | None) -> QueueCapacity | None:
        """Return how many more jobs can be queued now, or None if no limit is known. Each task of an array counts."""
        capacities, partition = [], self.get_partition(partition_names)
        if (max_job_count := self._config.get("MaxJobCount", "")).isdecimal():
            # Jobs that ended in the last few minutes still count toward this limit.
            flags = ("--all", "--noheader", "--array", "--states=all", "--format=%i")
            listed_jobs = re.findall(
                r"^\d", client.run("squeue", *flags, cluster=self._name), re.MULTILINE
            )
            capacities.append(
                QueueCapacity(
                    int(max_job_count) - 1 - len(listed_jobs), f"MaxJobCount is {max_job_count}"
                )
            )
        if user_limits := [
            int(jobs)
            for jobs in self._read_account_limits(partition.name, partition.qos).jobs
            if jobs.isdecimal()
        ]:
            num_active = sum(job.is_active for job in client.read_jobs(self._name).values())
            capacities.append(
                QueueCapacity(min(user_limits) - num_active, f"your MaxSubmitJobs is {min(user_limits)}")
            )
        return min(capacities, default=None)
