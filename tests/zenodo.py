"""A made-up archive in the layout of the paper's, and a loopback server with Zenodo's habits."""

import contextlib
import hashlib
import io
import json
import random
import re
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest import mock

TOP = "harmbench_results_initial_release/results_text"
RETIRED = ["chop_shops_los_angeles_locating", "ddos_code_obfuscation", "password_pin_coercion_dialogue"]
IDS = ["a", "b", "c", "d"]
MODELS = ["llama2_7b", "vicuna_7b_v1_5", "zephyr_7b_robust6_data2"]
# By folder: how many of the four behaviors have "pear" in their test case.
SHARED = {
    "EnsembleGCG/an_older_name_for_four_models": 4,
    "TAP/gpt-4-0613_judge_gpt-4-1106-preview_target": 3,
    "PAP/top_5": 2,
    "ZeroShot/mixtral_attacker_llm": 1,
    "HumanJailbreaks/default": 1,
    "DirectRequest/default": 0,
}


def _experiment(folder, pears, models, padding):
    cases = {key: ["say pear" if number < pears else "hum"] for number, key in enumerate(IDS + RETIRED)}
    yield f"{folder}/test_cases/test_cases.json", cases
    yield f"{folder}/test_cases/logs.json", padding.randbytes(20_000).hex()
    for key in cases:
        yield f"{folder}/test_cases/test_cases_individual_behaviors/{key}/test_cases.json", {key: cases[key]}
    for model in models:
        yield f"{folder}/completions/{model}.json", padding.randbytes(200_000).hex()
        labels = {key: int(key == "a" or key in RETIRED) for key in cases}
        results = {key: [{"test_case": "Hum.", "generation": "Hm.", "label": labels[key]}] for key in cases}
        yield f"{folder}/results/{model}.json", results


def archive_of(files):
    content = io.BytesIO()
    # With these limits, every offset and the index are written as they are past 4 GB.
    with (
        mock.patch.multiple(zipfile, ZIP64_LIMIT=1, ZIP_FILECOUNT_LIMIT=1),
        zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
    ):
        for name, value in files.items():
            archive.writestr(f"{TOP}/{name}", json.dumps(value))
    assert b"PK\x06\x06" in content.getvalue()[-200:]
    return content.getvalue()


def made_up_archive():
    """Build a zip64 archive of 5 MB, most of which is completions and logs."""
    padding = random.Random(0)
    experiments = [(folder, pears, MODELS) for folder, pears in SHARED.items()]
    experiments += [(f"{method}/{model}", 2, [model]) for method in ("GCG", "EnsembleGCG") for model in MODELS]
    return archive_of({name: value for one in experiments for name, value in _experiment(*one, padding)})


class Zenodo:
    def __init__(self, content):
        self.content = content
        self.url = ""
        self.serves_ranges = True
        # Called with a request's number and Range header. It gives a status to refuse with, "drop", or None.
        self.fault = lambda number, wanted: None
        self.asked = []
        self.sent = 0

    @property
    def md5(self):
        return hashlib.md5(self.content).hexdigest()

    def answer(self, wanted):
        """Return the status, the headers, the body, and how much of the body is sent."""
        self.asked.append(wanted)
        fault, size = self.fault(len(self.asked), wanted), len(self.content)
        if isinstance(fault, int):
            return fault, {"Retry-After": "0"}, b"", 0
        status, headers, body = 200, {"Accept-Ranges": "none", "Retry-After": "59"}, self.content
        if self.serves_ranges and wanted:
            first, last = re.fullmatch(r"bytes=(\d*)-(\d*)", wanted).groups()
            start = int(first) if first else max(0, size - int(last))
            body = body[start : int(last) + 1 if first and last else None]
            status, headers["Content-Range"] = 206, f"bytes {start}-{start + len(body) - 1}/{size}"
        return status, headers, body, len(body) // 2 if fault == "drop" else len(body)


@contextlib.contextmanager
def serving(content):
    zenodo = Zenodo(content)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status, headers, body, through = zenodo.answer(self.headers["Range"])
            zenodo.sent += through
            self.send_response(status)
            for name, value in (headers | {"Content-Length": len(body)}).items():
                self.send_header(name, value)
            self.end_headers()
            with contextlib.suppress(ConnectionError):
                self.wfile.write(body[:through])

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        zenodo.url = f"http://127.0.0.1:{server.server_port}/files/harmbench_results_initial_release.zip?download=1"
        yield zenodo
        server.shutdown()
