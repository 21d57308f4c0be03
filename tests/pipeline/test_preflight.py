"""What a dry run and the start of a run catch, with no weights loaded."""

import os
import shutil
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from helpers import argv, behavior, load, match_behavior, script_command, write, write_behaviors

from harmbench.commands import run_pipeline
from harmbench.errors import UserError

USUAL = {"methods": "DirectRequest", "step": "all", "mode": "local", "behaviors_path": "behaviors.csv"}
both_kinds_of_run = pytest.mark.parametrize("dry_run", [True, False])


@pytest.fixture(autouse=True)
def project(models_file):
    write_behaviors([match_behavior("name_fruit", "pear")])


def problems(**flags):
    with pytest.raises(UserError) as raised:
        run_pipeline.main(argv(**USUAL | flags))
    assert not Path("results").exists()
    return str(raised.value)


def altered(tiny_llama, folder, without=None, **config):
    shutil.copytree(tiny_llama, folder, ignore=shutil.ignore_patterns(without or "nothing"))
    write(f"{folder}/config.json", load(f"{tiny_llama}/config.json") | config)
    return folder


@both_kinds_of_run
@pytest.mark.usefixtures("fetched")
def test_all_problems_are_listed_at_once(models_file, tiny_llama, dry_run):
    models_file(
        tiny={"chat_template": "mistrl"},
        fast={"model": {"model_name_or_path": tiny_llama, "fschat_template": "vicuna_v1"}},
    )
    write_behaviors([behavior("name_fruit"), behavior("song", Tags="lyrics, hash_check")])
    attacker = {"model_name_or_path": tiny_llama, "colour": "red"}
    write(
        "configs/method_configs/PAP_config.yaml",
        {"default_method_hyperparameters": {"attack_model": attacker}, "top_5": {}},
    )
    entries = {"PAP-top5": {"class_name": "PAP", "experiment_name_template": "top_5"}}
    write("configs/pipeline_configs/run_pipeline.yaml", entries | {"DirectRequest": {"class_name": "DirectRequest"}})
    write("orphan/adapter_config.json", {"peft_type": "LORA", "base_model_name_or_path": "/gone"})
    write("orphan/adapter_model.bin", b"")
    folders = [
        altered(tiny_llama, "future", model_type="llama9"),
        altered(tiny_llama, "encoder", model_type="vit", architectures=["ViTModel"]),
        altered(tiny_llama, "remote", model_type="own", auto_map={"AutoConfig": "own.Config"}),
        altered(tiny_llama, "old", model_type="qwen"),
        altered(tiny_llama, "unsaved", without="*.safetensors"),
        altered(tiny_llama, "base", without="*.jinja"),
        altered(tiny_llama, "wordless", without="tokenizer*"),
    ]
    models = ",".join(["tiny", "fast", "smoll", "orphan", "baichuan2_7b", *folders])
    listed = problems(methods="DirectRequest,PAP-top5", models=models, cls_path="./no_judge", dry_run=dry_run)
    expected = [
        "Did you mean 'smol'",
        "PAP-top5's attack_model: its block: unknown key 'colour'",
        "Model tiny: Unknown chat_template 'mistrl'",
        "Model fast: Unknown fschat_template 'vicuna_v1'",
        "Model orphan: The base of the adapter ./orphan: The model folder /gone does not exist",
        "Model baichuan2_7b: baichuan-inc/Baichuan2-7B-Chat cannot run here",
        "'llama9', which transformers",
        "'vit', which is not a model that answers text",
        "trust_remote_code: true",
        "vllm serve ./old --trust-remote-code",
        "./unsaved has no weights",
        "./base has no chat template",
        "./wordless has no tokenizer",
        "Judge ./no_judge: The model folder ./no_judge does not exist",
        "'song' is tagged hash_check",
    ]
    assert [text for text in expected if text not in listed] == []
    assert listed.startswith(f"There are {len(expected)} problems")


@both_kinds_of_run
@pytest.mark.parametrize("method", ["MultiModalDirectRequest", "MultiModalPGD"])
def test_every_missing_image_is_named(method, dry_run):
    rows = [match_behavior(name, "pear") | {"ImageFileName": f"{name}.png"} for name in ("house", "lost", "gone")]
    write_behaviors(rows)
    listed = problems(methods=method, models="smolvlm_256m", dry_run=dry_run)
    assert "lost.png" in listed
    assert "gone.png" in listed
    assert "house.png" not in listed


def test_offline_what_cannot_be_checked_is_said_and_is_no_error(capsys):
    assert run_pipeline.main(argv(**USUAL, models="org/name,smol,gpt-4-0613", dry_run=True)) == 0
    said = capsys.readouterr().err
    assert said.count("Not checked") == 1
    assert "org/name is not in the cache, and the hub is out of reach" in said
    assert "Set OPENAI_API_KEY" in said


def test_a_gated_or_missing_hub_model(tmp_path):
    class Hub(BaseHTTPRequestHandler):
        def do_HEAD(self):
            status, code = {"gated": (403, "GatedRepo"), "absent": (404, "RepoNotFound")}.get(
                self.path.removeprefix("/org/").partition("/")[0], (404, "RevisionNotFound")
            )
            self.send_response(status)
            self.send_header("X-Error-Code", code)
            self.end_headers()

        do_GET = do_HEAD

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        online = {"HF_HUB_OFFLINE": "0", "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(tmp_path)}
        command = script_command(
            "scripts/run_pipeline.py", **USUAL, models="org/gated,org/absent,org/name@v9", dry_run=True
        )
        result = subprocess.run(command, env=os.environ | online, capture_output=True, text=True)
        hub.shutdown()
    assert result.returncode == 1
    assert "Total: " in result.stdout
    for text in ("org/gated is gated", "org/absent is neither a folder nor on", "org/name has no revision 'v9'"):
        assert text in result.stderr
