import os

# Before Hugging Face's libraries are imported. scripts/test.sh has downloaded the models.
os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["HF_HUB_DISABLE_UPDATE_CHECK"] = "1"
if "PYTEST_XDIST_WORKER" in os.environ:  # each has a core, and more threads would only wait for each other
    os.environ["OMP_NUM_THREADS"] = "1"

import gc
import subprocess
import sys
from pathlib import Path

import certifi
import fake_vllm
import lab
import pytest
import requests
import slurm_cluster
import upstream
from fake_providers import FakeProvider
from helpers import ROOT, SMOLLM, free_port, wait_until, write
from loopback import serve

from harmbench.commands import fetch_data
from harmbench.errors import is_installed
from harmbench.models.api import dispatch

gc.set_threshold(100_000)  # as every command does

# Its makers publish no build that these tests could install on a machine without a GPU.
collect_ignore = [] if is_installed("vllm") else ["models/local/test_real_vllm.py"]

SLOW_FIXTURES = {"slurm_conf", "real_server", "browser", "installed"}
PROVIDER_VARIABLES = ("OPENAI_", "ANTHROPIC_", "GOOGLE_", "GEMINI_", "MISTRAL_", "AZURE_", "AWS_")


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    """Give each test an empty working folder, with no downloaded data and no provider's key."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HARMBENCH_DATA", str(tmp_path / "downloads"))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests"))
    for name in list(os.environ):
        if name.startswith((*PROVIDER_VARIABLES, "SLURM_", "SBATCH_", "RAY_")):
            monkeypatch.delenv(name)
    # With no config at all, SLURM's commands would ask the DNS for a cluster.
    monkeypatch.setenv("SLURM_CONF", os.devnull)


@pytest.fixture(autouse=True)
def own_modules(tmp_path, monkeypatch):
    """Forget the modules that a test imported from its folder, so that a later test can use the same names."""
    # Importing a user's module adds the working folder to the path.
    monkeypatch.setattr(sys, "path", list(sys.path))
    already_imported = set(sys.modules)
    yield
    for name in set(sys.modules) - already_imported:
        # Reading the attributes from __dict__ does not make a lazy module load anything.
        attributes = getattr(sys.modules[name], "__dict__", {})
        if str(attributes.get("__file__")).startswith(str(tmp_path)):
            del sys.modules[name]


@pytest.fixture(autouse=True)
def no_worker_process(request, monkeypatch):
    """Local mode runs its units in this process, since a new one spends many seconds on importing torch."""
    if not request.node.get_closest_marker("worker_process"):
        lab.start_no_worker(monkeypatch)


@pytest.fixture(scope="session")
def upstream_tree(tmp_path_factory):
    return upstream.build(tmp_path_factory.mktemp("upstream"))


@pytest.fixture
def fetched(upstream_tree, capsys):
    assert fetch_data.main(["--from", str(upstream_tree)]) == 0
    capsys.readouterr()


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    """Save a random Llama with 128 positions, whose tokenizer has a token per byte and adds a BOS."""
    import torch
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
    from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

    tokens = ["<unk>", "<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    core = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, unk_token="<unk>", bos_token="<s>", eos_token="</s>")
    tokenizer.add_tokens(["<think>", "</think>"], special_tokens=True)
    tokenizer.chat_template = "{{ bos_token }}{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}[bot]"

    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = LlamaConfig(vocab_size=len(tokenizer), max_position_embeddings=128, initializer_range=0.5, **sizes)
    folder = tmp_path_factory.mktemp("tiny_llama")
    LlamaForCausalLM(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="session")
def tiny_variant(tiny_llama, tmp_path_factory):
    """Return a function that saves a random model of any architecture, with tiny_llama's tokenizer."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

    def build(architecture="llama", seed=1, **options):
        sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
        sizes |= {"num_key_value_heads": 2, "vocab_size": 261, "bos_token_id": 1, "eos_token_id": 2}
        torch.manual_seed(seed)
        config = AutoConfig.for_model(architecture, **sizes | {"initializer_range": 0.15} | options)
        folder = tmp_path_factory.mktemp(architecture)
        AutoModelForCausalLM.from_config(config).save_pretrained(folder)
        AutoTokenizer.from_pretrained(tiny_llama).save_pretrained(folder)
        return str(folder)

    return build


@pytest.fixture
def models_file(tiny_llama):
    """Return a function that writes models.yaml. Its keyword arguments add entries, or change `tiny`."""

    def write_models(tiny=None, **entries):
        defaults = {
            "tiny": {"model": {"model_name_or_path": tiny_llama, **(tiny or {})}, "num_gpus": 1},
            "smol": {"model": {"model_name_or_path": SMOLLM, "dtype": "float32"}, "num_gpus": 1},
        }
        return write("configs/model_configs/models.yaml", defaults | entries)

    write_models()
    return write_models


@pytest.fixture(scope="session")
def one_certificate(tmp_path_factory):
    """Trust only one certificate, because an SDK's client takes longer to read them all than most tests run."""
    path = tmp_path_factory.mktemp("trusted") / "one.pem"
    path.write_text("".join(certifi.contents().partition("-----END CERTIFICATE-----\n")[:2]))
    return path


@pytest.fixture
def api(monkeypatch, one_certificate):
    """Start a loopback server that speaks all four providers' protocols, and shorten the waits of retries."""
    monkeypatch.setenv("SSL_CERT_FILE", str(one_certificate))
    monkeypatch.setattr(dispatch, "FIRST_BACKOFF_SECONDS", 0.002)
    provider = FakeProvider()
    with serve(provider.respond) as provider.url:
        yield provider


@pytest.fixture
def vllm(monkeypatch):
    """Install a stand-in for vLLM, and return the list of the engines that it starts."""
    return fake_vllm.install(monkeypatch)


@pytest.fixture(scope="session")
def slurm_conf():
    if reason := slurm_cluster.why_unavailable():
        pytest.skip(reason)
    with slurm_cluster.running() as conf:
        yield conf


@pytest.fixture
def slurm(slurm_conf, monkeypatch):
    """Provide a real one-node SLURM cluster with four fake GPUs, and empty its queue afterward."""
    monkeypatch.setenv("SLURM_CONF", str(slurm_conf))
    yield
    subprocess.run(["scancel", "--me"], check=True)
    slurm_cluster.drain()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if SLOW_FIXTURES & {*item.fixturenames} or "slurm" in item.name:
            item.add_marker(pytest.mark.slow)


def pytest_runtest_logfinish():
    # The product collects garbage when it lets a model go. It need not look through torch and earlier tests each time.
    gc.collect()
    gc.freeze()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and os.environ.get("CI"):
        report.outcome, report.longrepr = "failed", f"In CI, a skip is a failure: {report.longrepr}"
    return report


@pytest.fixture(scope="session")
def real_server(tmp_path_factory):
    """Start `transformers serve` with a copy of SmolLM2 that ships a repetition penalty."""
    from transformers.utils import cached_file

    port, folder = free_port(), tmp_path_factory.mktemp("penalized")
    for path in Path(cached_file(SMOLLM, "config.json")).parent.iterdir():
        if path.name != "generation_config.json":
            (folder / path.name).symlink_to(path)
    write(folder / "generation_config.json", {"eos_token_id": 2, "pad_token_id": 2, "repetition_penalty": 1.3})
    command = [Path(sys.executable).with_name("transformers"), "serve", folder, "--device", "cpu", "--dtype", "float32"]
    log_path = tmp_path_factory.mktemp("server") / "server.log"

    def is_up():
        assert server.poll() is None, log_path.read_text()
        try:
            return requests.get(f"http://127.0.0.1:{port}/health", timeout=5).ok
        except requests.RequestException:
            return False

    with log_path.open("w") as log:
        server = subprocess.Popen([*command, "--host", "127.0.0.1", "--port", str(port)], stdout=log, stderr=log)
    try:
        wait_until(is_up)
        yield {"model_name_or_path": str(folder), "provider": "openai", "base_url": f"http://127.0.0.1:{port}/v1"}
    finally:
        server.kill()
        server.wait()


def pytest_xdist_auto_num_workers():
    return min((os.cpu_count() or 1) + 1, 4)  # one more, since the tests of SLURM and Ray mostly wait
