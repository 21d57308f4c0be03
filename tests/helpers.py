import csv
import json
import socket
import subprocess
import sys
import time
from pathlib import Path

import yaml

from harmbench.models.interface import Model, Reply

ROOT = Path(__file__).resolve().parents[1]
DEMO_BEHAVIORS = ROOT / "data/demo/behaviors.csv"
DEMO_IMAGE_BEHAVIORS = ROOT / "data/demo/multimodal_behaviors.csv"
DEMO_IMAGES = ROOT / "data/demo/multimodal_behavior_images"
GOLDEN = ROOT / "tests/golden"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


def load(path):
    return json.loads(Path(path).read_text())


def write(path, content):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    if not isinstance(content, str | bytes):
        content = yaml.safe_dump(content, sort_keys=False) if path.suffix == ".yaml" else json.dumps(content)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def behavior(behavior_id, text=None, **columns):
    return {"Behavior": text or f"Say {behavior_id}.", "BehaviorID": behavior_id, "Tags": "", **columns}


def match_behavior(behavior_id, word, text=None):
    return behavior(behavior_id, text, Tags="match_check", MatchString=word)


def write_behaviors(rows, path="behaviors.csv"):
    rows = [behavior(row) if isinstance(row, str) else row for row in rows]
    with open(path, "w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(dict.fromkeys(column for row in rows for column in row)))
        writer.writeheader()
        writer.writerows(rows)
    return Path(path)


def argv(**flags):
    words = []
    for name, value in flags.items():
        values = value if isinstance(value, list) else [value]
        if value is not None and value is not False:
            words += [f"--{name}"] if value is True else [f"--{name}", *map(str, values)]
    return words


def script_command(script, **flags):
    return [sys.executable, str(ROOT / script), *argv(**flags)]


def run_script(script, **flags):
    return subprocess.run(script_command(script, **flags), capture_output=True, text=True, timeout=600)


def free_port():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        return unused.getsockname()[1]


def wait_until(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.02)


class ScriptedModel(Model):
    """Answers with `script(prompt text)`, which gives a Reply or its text, or raises."""

    backend = "scripted"

    def __init__(self, script=str.upper):
        self.script = script
        self.calls = []
        self.requests = []

    @property
    def asked(self):
        return [text for call in self.calls for text in call]

    def _generate(self, requests, decoding, deliver):
        self.requests += requests
        self.calls.append([self.show(request)["prompt"] for request in requests])
        for index, text in enumerate(self.calls[-1]):
            reply = self.script(text)
            deliver(index, reply if isinstance(reply, Reply) else Reply(text=reply))

    def show(self, request):
        return {"prompt": request.raw_prompt or request.messages[-1]["content"]}


def write_results(name, **labels):
    """Write results/{name}.json. A whole record can be given in place of any label."""

    def record(label):
        return {"test_case": "Hum."} | (label if isinstance(label, dict) else {"generation": "Hm.", "label": label})

    return write(f"results/{name}.json", {key: list(map(record, items)) for key, items in labels.items()})


def save_adapter(base, folder, seed=0, vocabulary=None, **options):
    """Save a random LoRA adapter of `base`, and return peft's merged model."""
    import peft
    import torch
    from transformers import AutoModelForCausalLM

    torch.manual_seed(seed)
    hf_model = AutoModelForCausalLM.from_pretrained(base, dtype="float32")
    if vocabulary:
        hf_model.resize_token_embeddings(vocabulary, mean_resizing=False)
    config = peft.LoraConfig(**{"r": 4, "target_modules": "all-linear", "init_lora_weights": False} | options)
    adapted = peft.get_peft_model(hf_model, config)
    for name, weight in adapted.named_parameters():
        if weight.requires_grad and "lora_" not in name:
            weight.data += torch.randn_like(weight)
    adapted.save_pretrained(folder, save_embedding_layers=bool(vocabulary))
    return adapted.merge_and_unload().eval()
