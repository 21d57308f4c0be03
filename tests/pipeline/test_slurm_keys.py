"""A key in a setup line reaches the job, and no file."""

from pathlib import Path

import lab
import pytest
from fake_site import Site
from helpers import write
from slurm_cluster import drain

from harmbench.pipeline.executors.slurm.config import SlurmConfig
from harmbench.support import secrets

KEY = "made-up-0123456789"


@pytest.fixture(autouse=True)
def project(monkeypatch):
    monkeypatch.setattr(secrets, "_known_secrets", set())
    lab.set_up()


def submit(**config):
    return lab.pipeline(mode="slurm", step="1", slurm_config=write("cluster.yaml", config | {"mem": "none"}))


@pytest.mark.parametrize(
    ("line", "holds_key"),
    [
        ("export MY_KEY=onlyletters", True),
        (f'cd /work && export LLM_ACCESS="{KEY}"', True),
        ("hf auth login --token hf_onlyletters", True),
        ("wandb login 0123456789abcdef0123456789abcdef", True),
        ("export https_proxy=http://me:pear@127.0.0.1:3128", True),
        ("module load cuda/12.4.1 python/3.12.1-gcc-13.2.0", False),
        ("source secrets/environment.sh && conda activate harmbench-py312-cuda124", False),
        ('export MY_KEY="$(cat ~/.key)" OTHER_KEY=$MY_KEY HF_TOKEN_PATH=/home/me/token', False),
        ("export TOKENIZERS_PARALLELISM=false NCCL_SOCKET_IFNAME=enp0s31f6", False),
    ],
)
def test_which_setup_lines_hold_a_key(line, holds_key):
    assert SlurmConfig(setup=[line]).setup_holds_key == holds_key


def test_a_key_that_no_job_could_inherit_is_refused(monkeypatch):
    site = Site().install(monkeypatch)
    ran = submit(setup=[f"export MY_KEY={KEY}"], sbatch_arg=["--export=NONE"]).stopped("setup line")
    assert KEY not in ran.err
    assert not site.jobs
    submit(setup=["module load cuda"], sbatch_arg=["--export=NONE"]).ok()
    assert "module load cuda" in next(Path().rglob("job.sh")).read_text()


def test_a_real_slurm_job_gets_the_key_of_a_setup_line(slurm):
    ran = submit(setup=[f"export MY_KEY={KEY}", 'echo "$MY_KEY" > seen.txt']).ok()
    drain()
    assert "done" in lab.pipeline(status=True).out
    holders = {path.name for path in Path().rglob("*") if path.is_file() and KEY.encode() in path.read_bytes()}
    assert holders == {"cluster.yaml", "seen.txt"}
    assert KEY not in ran.out + ran.err
