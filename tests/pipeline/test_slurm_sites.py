"""SLURM as sites have set it up."""

import re

import lab
import pytest
from fake_site import Site
from helpers import write
from slurm_cluster import drain

WELCOME = "Welcome to Orchard 3\nChecking your allocation (2207)... fine\n"


@pytest.fixture(autouse=True)
def project():
    lab.set_up()


def submit(config=None, **flags):
    return lab.pipeline(mode="slurm", slurm_config=write("cluster.yaml", config or {}), **flags)


def has_gpus(job):
    return "gpus-per-node" in job


@pytest.mark.parametrize(
    ("habits", "config", "variables"),
    [
        ({}, {}, {}),
        ({}, {"sbatch_arg": ["--clusters=gpus"]}, {}),
        ({}, {"sbatch_arg": ["--clusters=gpus,more"]}, {}),
        ({}, {"sbatch_arg": ["--clusters=gpus"], "cpu_sbatch_arg": []}, {}),
        ({}, {}, {"SBATCH_CLUSTERS": "gpus"}),
        ({"routes": lambda _: "gpus"}, {}, {}),
        ({"says": WELCOME + "{id}"}, {}, {}),
        ({"says": WELCOME + "Submitted batch job {id}"}, {}, {}),
        ({"says": "Submitted batch job {id} on cluster {cluster}", "routes": lambda _: "gpus"}, {}, {}),
        ({"says": "{id}\nHours left:\n2207"}, {}, {}),
        ({"says": "Your job is on its way."}, {}, {}),
    ],
)
def test_jobs_go_in_once_and_can_be_followed_and_canceled(habits, config, variables, monkeypatch):
    site = Site(**habits).install(monkeypatch)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert submit(config).ok().out.count("SLURM job") == 4
    assert [job.get("dependency") for job in site.jobs] == [None, "afterok:4100", "afterok:4101", "afterok:4102"]
    assert len({job["cluster"] for job in site.jobs}) == 1

    submit(config).ok()
    assert len(site.jobs) == 4
    assert lab.pipeline(status=True).out.count("queued") == 4
    assert "Canceled 4 job(s)" in lab.pipeline(cancel=True).ok().out
    assert not site.waiting


def test_the_limits_are_those_of_the_cluster_that_gets_the_jobs(monkeypatch):
    site = Site().install(monkeypatch)
    said = submit({"sbatch_arg": ["--clusters=gpus"]}).ok().out
    assert site.jobs[0]["time"] == "120"
    assert "scancel --clusters=gpus 4100" in said


def test_a_job_never_waits_for_one_on_another_cluster(monkeypatch):
    site = Site(routes=lambda options: "gpus" if has_gpus(options) else "cores").install(monkeypatch)
    submit().stopped("cannot wait for the jobs on cores")
    assert {job["cluster"] for job in site.waiting} == {"cores"}
    submit({"sbatch_arg": ["-M", "gpus"], "cpu_sbatch_arg": ["--clusters=cores"]}).stopped("must name one cluster")


POLICY = "\nJob violates accounting/QOS policy (job submit limit, user's size and/or time limits)"
RULES = {
    "mem: none": lambda job: job.keys() & {"mem", "mem-per-gpu"} and "You cannot request memory",
    "min_gpus: 1": lambda job: not has_gpus(job) and f"QOSMinGRES{POLICY}",
    "cpu_sbatch_arg: []": lambda job: "constraint" in job and not has_gpus(job) and "Invalid feature specification",
    "gpu_option: --gres=gpu:{n}": lambda job: has_gpus(job) and "Use --gres to ask for GPUs",
}


@pytest.mark.parametrize("cure", RULES)
def test_a_refusal_is_quoted_with_the_line_that_cures_it(cure, monkeypatch):
    site, usual = Site(refuses=RULES[cure]).install(monkeypatch), "sbatch_arg: [--constraint=nvlink]\n"
    refused = submit(usual).stopped("sbatch: error: ")
    assert cure in re.findall("`(.*?)`", refused.err)
    submit(usual + cure).ok()
    assert len(site.jobs) == 4


def test_an_unknown_refusal_lists_the_likely_settings(monkeypatch):
    Site(refuses=lambda _: "Unspecified error").install(monkeypatch)
    submit().stopped("`mem: none`")


def test_jobs_without_a_gpu_have_rules_of_their_own(monkeypatch):
    site = Site().install(monkeypatch)
    usual = {"partition": "gpu", "account": "lab_gpu", "qos": "a100", "sbatch_arg": ["--constraint=nvlink"]}
    submit(usual | {"cpu_partition": "cpu", "cpu_account": "lab", "cpu_qos": "none"}, cpu_sbatch_arg="").ok()
    rules = {(has_gpus(job), *map(job.get, ("partition", "account", "qos", "constraint"))) for job in site.jobs}
    assert rules == {(True, "gpu", "lab_gpu", "a100", "nvlink"), (False, "cpu", "lab", None, None)}


@pytest.mark.slow
def test_a_real_slurm_hands_on_the_environment_under_sbatch_export_none(slurm, monkeypatch):
    monkeypatch.setenv("SBATCH_EXPORT", "NONE")
    monkeypatch.setenv("MY_SETTING", "kept")
    submit({"setup": ['echo "$MY_SETTING" > seen.txt'], "mem": "none"}, step="1").ok()
    drain()
    with open("seen.txt") as seen:
        assert seen.read() == "kept\n"
    assert "done" in lab.pipeline(status=True).out


def test_a_second_file_with_the_same_ids_is_not_taken_for_the_one_in_the_queue(monkeypatch):
    Site().install(monkeypatch)
    submit().ok()
    submit(behaviors_path=lab.behaviors("Say fig.", "Say yew.", path="other.csv")).stopped("queued for")
    submit(behaviors_path=lab.behaviors("Say pear.", "Say plum.", "Say fig.", path="longer.csv")).ok()
