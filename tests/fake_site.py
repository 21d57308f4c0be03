"""SLURM's commands at a site with habits that a one-node cluster cannot have. Jobs wait until they are canceled."""

import io
import re
from contextlib import nullcontext
from dataclasses import dataclass, field
from types import SimpleNamespace

from harmbench.pipeline.executors.slurm import client


@dataclass
class Site:
    # From a job's options to sbatch's complaint, or to the cluster that a wrapper sends it to.
    refuses: object = lambda options: None
    routes: object = lambda options: None
    # What sbatch prints, with {id} and {cluster}.
    says: str | None = None
    jobs: list = field(default_factory=list)

    def install(self, monkeypatch):
        monkeypatch.setattr(client.shutil, "which", lambda name: name if hasattr(self, name) else None)
        monkeypatch.setattr(client, "_start", self._start)
        return self

    def _start(self, program, *words, output=None, variables=None):
        options = dict(word[2:].partition("=")[::2] for word in words if word.startswith("--"))
        printed, complaint = getattr(self, program)(options, [word for word in words if not word.startswith("--")])
        if output:
            output.write(printed)
        process = {"returncode": int(bool(complaint)), "stderr": io.StringIO(complaint), "wait": lambda: None}
        return nullcontext(SimpleNamespace(communicate=lambda: (printed, complaint), **process))

    @property
    def waiting(self):
        return [job for job in self.jobs if job["state"] == "PENDING"]

    def _on(self, options):
        return [job for job in self.jobs if job["cluster"] == options.get("clusters", "home")]

    def sbatch(self, options, _):
        if complaint := self.refuses(options):
            return "", f"sbatch: error: {complaint}\n"
        cluster = self.routes(options) or options.get("clusters", "home").split(",")[len(self.jobs) % 2 - 1]
        self.jobs.append(options | {"id": str(4100 + len(self.jobs)), "cluster": cluster, "state": "PENDING"})
        return (self.says or ("{id}" if cluster == "home" else "{id};{cluster}")).format(**self.jobs[-1]), ""

    def squeue(self, options, _):
        lines = [f"CLUSTER: {options['clusters']}"] if "clusters" in options else []
        for job in self._on(options):
            fields = {"i": job["id"], "T": job["state"], "r": "Priority", "j": job["job-name"]}
            lines.append(re.sub(r"%(\w)", lambda code, own=fields: own[code[1]], options["format"]))
        return "\n".join(lines), ""

    def scancel(self, options, ids):
        for job in self._on(options):
            job["state"] = "CANCELLED" if job["id"] in ids else job["state"]
        return "", ""

    def scontrol(self, options, words):
        hours = 48 if options.get("clusters", "home") == "home" else 2
        partition = f"PartitionName=main Default=YES MaxTime={hours}:00:00"
        return "MaxArraySize = 1001\nMaxJobCount = 10000" if "config" in words else partition, ""

    def sinfo(self, *_):
        return "64|512000|gpu:4", ""
