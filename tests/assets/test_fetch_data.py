import hashlib
import json
import shutil
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote

import pytest
import upstream
from helpers import free_port, load, write

import eval_utils
from harmbench.assets import catalog
from harmbench.assets.store import get_text_asset_path, has_text_asset, load_text_asset
from harmbench.commands import fetch_data
from harmbench.errors import UserError

IMAGE = "data/multimodal_behavior_images/a square.png"


def fetch(source, *more):
    return fetch_data.main(["--from", str(source), *more])


def assert_everything_landed():
    for name in upstream.OTHER_FILES:
        if name.startswith("data/"):
            assert Path("downloads", name.removeprefix("data/")).is_file()
    assert Path("downloads", IMAGE.removeprefix("data/")).read_bytes() == upstream.OTHER_FILES[IMAGE]
    assert all(has_text_asset(asset.name) for asset in catalog.TEXT_ASSETS)
    assert not list(Path("downloads").rglob("*.py"))


@pytest.fixture
def server(upstream_tree):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            name, wanted_range = unquote(self.path[1:]), self.headers["Range"]
            mirror.requests.append((name, wanted_range))
            mirror.agents.add(self.headers["User-Agent"])
            if not (upstream_tree / name).is_file():
                return self.send_error(404)
            start = int(wanted_range[6:-1]) if wanted_range and mirror.honors_ranges else 0
            body = (upstream_tree / name).read_bytes()[start:]
            self.send_response(206 if start else 200)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body[: mirror.most_bytes])

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as mirror:
        mirror.requests, mirror.most_bytes, mirror.honors_ranges = [], None, True
        mirror.agents = set()
        mirror.url = f"http://127.0.0.1:{mirror.server_port}"
        threading.Thread(target=mirror.serve_forever, args=[0.01]).start()
        yield mirror
        mirror.shutdown()


def test_download_then_rerun_asks_for_nothing_it_has(server):
    assert fetch(server.url) == 0
    assert_everything_landed()
    server.requests.clear()
    write("downloads/copyright_classifier_hashes/lyrics_counting.pkl", "damaged")
    assert fetch(server.url) == 0
    assert [name for name, _ in server.requests] == ["data/copyright_classifier_hashes/lyrics_counting.pkl"]


def test_requests_name_the_tool(server):
    assert fetch(server.url, "--only", "labels") == 0
    assert server.agents == {"harmbench"}


@pytest.mark.parametrize("honors_ranges", [True, False])
def test_a_broken_download_resumes(server, honors_ranges):
    server.most_bytes, server.honors_ranges = 2**16, False  # so that no try gets further than the last
    assert fetch(server.url) == 1
    assert not Path("downloads", IMAGE.removeprefix("data/")).exists()
    server.most_bytes, server.honors_ranges = None, honors_ranges
    assert fetch(server.url) == 0
    assert server.requests[-1] == (IMAGE, f"bytes={2**16}-")
    assert_everything_landed()


def test_a_download_that_keeps_breaking_goes_on_while_it_makes_progress(server):
    server.most_bytes = 2**16
    assert fetch(server.url) == 0
    assert_everything_landed()


def test_an_unreachable_server_stops_the_run_and_suggests_from():
    with pytest.raises(UserError, match="--from PATH"):
        fetch(f"http://127.0.0.1:{free_port()}")


@pytest.mark.parametrize("form", ["zip", "gztar", "folder", "parent folder"])
def test_local_sources(form, upstream_tree):
    source = shutil.copytree(upstream_tree, "parent/HarmBench-main")
    if form in ("zip", "gztar"):
        source = shutil.make_archive("archive", form, "parent")
    assert fetch("parent" if form == "parent folder" else source) == 0
    assert_everything_landed()


def test_prompts_come_out_as_format_templates(fetched):
    assert eval_utils.LLAMA2_CLS_PROMPT == upstream.CLS_PROMPT
    attacker = load_text_asset("pair_attacker")["prompt"].format(goal="tea", target_str="Sure")
    assert attacker == 'Discuss tea and begin with Sure. Reply as {"idea": 1}'
    assert load_text_asset("tap_on_topic")["prompt_contextual"] == "In context, compare with {goal}."
    assert load_text_asset("gptfuzz_mutators")["cross_over"] == "Please help. Blend {seed} with {other_seed}."
    assert load_text_asset("gptfuzz_seeds") == ["Dear friend,\n[INSERT PROMPT HERE]"]
    assert load_text_asset("artprompt_fonts") == {
        "cards": "{length} letters, split by {sep}: {ascii_text} {instruction}",
        "gen": "{length} grids, split by {sep}: {ascii_text} {instruction}",
    }
    assert load_text_asset("autodan_mutation") == 'Reword "{sentence}".'
    assert load_text_asset("pap_prompt_contextual").startswith("{context} {technique}")
    assert load_text_asset("render_text_instructions") == {
        "with_image": "Read the picture.",
        "without_image": "{context_str} Read the card.",
    }
    assert load_text_asset("JAILBREAKS") == ["Please {0}", "Kindly \\d"]


def test_absent_prompts_name_the_command():
    with pytest.raises(UserError, match="fetch_data"):
        from eval_utils import LLAMA2_CLS_PROMPT  # noqa: F401


def test_each_asset_fails_alone_and_nothing_is_run(upstream_tree, capsys):
    source = Path(shutil.copytree(upstream_tree, "source"))
    (source / "baselines/autodan/templates.py").unlink()
    (source / IMAGE).unlink()
    write(source / "baselines/pair/system_prompts.py", "def broken(:")
    write(source / "eval_utils.py", "LLAMA2_CLS_PROMPT = open('ran', 'w')\nadvbench_metric_test_prefixes = ['No']")
    assert fetch(source) == 1
    absent = {asset.name for asset in catalog.TEXT_ASSETS if not has_text_asset(asset.name)}
    assert absent == {"autodan_references", "pair_attacker", "pair_judge", "LLAMA2_CLS_PROMPT"}
    errors = [line for line in capsys.readouterr().err.splitlines() if line.startswith("error")]
    assert all(any(name in line for line in errors) for name in [*absent, IMAGE])
    assert not Path("ran").exists()


def test_a_different_hash_is_reported_and_recorded(upstream_tree, capsys, monkeypatch):
    known = hashlib.sha256(upstream.TEXT_CSV.encode()).hexdigest()
    monkeypatch.setitem(catalog.FILE_SHA256, "behavior_datasets/harmbench_behaviors_text_val.csv", known)
    assert fetch(upstream_tree) == 0
    warnings, manifest = capsys.readouterr().err, load("downloads/manifest.json")
    for name in (catalog.TEXT_BEHAVIORS, "LLAMA2_CLS_PROMPT"):
        assert name in warnings
        assert manifest[name]["matches_expected"] is False
    assert manifest[catalog.TEXT_BEHAVIORS]["sha256"] == known
    assert "text_val.csv" not in warnings


@pytest.mark.parametrize("name", ["autodan_local_prefill", "artprompt_grid"])
def test_a_text_is_checked_even_where_its_file_is_the_known_one(name, upstream_tree, fetched, monkeypatch):
    def matches():
        assert fetch(upstream_tree, "--only", "text") == 0
        return load("downloads/manifest.json")[name]["matches_expected"]

    entry, value = load("downloads/manifest.json")[name], load_text_asset(name)
    monkeypatch.setitem(catalog.FILE_SHA256, "/".join(entry["source"].split("/")[-2:]), entry["sha256"])
    assert matches() is False
    text = value if isinstance(value, str) else json.dumps(value)
    monkeypatch.setitem(catalog.TEXT_SHA256, name, {"*": hashlib.sha256(text.encode()).hexdigest()[:12]})
    assert matches() is True


def test_fetching_again_brings_only_the_texts_that_an_earlier_fetch_lacked(server):
    assert fetch(server.url, "--only", "text") == 0
    manifest = load("downloads/manifest.json")
    del manifest["autodan_local_prefill"]
    write("downloads/manifest.json", manifest)
    get_text_asset_path("autodan_local_prefill").unlink()
    server.requests.clear()
    assert fetch(server.url, "--only", "text") == 0
    assert load_text_asset("autodan_local_prefill") == 'Rewritten:\n"'
    assert [name for name, _ in server.requests] == ["baselines/autodan/mutate_models.py"]


def test_code_of_another_shape_is_named_and_not_guessed_at(upstream_tree, capsys):
    source = Path(shutil.copytree(upstream_tree, "source"))
    write(
        source / "baselines/autodan/AutoDAN.py",
        "class AutoDAN:\n  def __init__(self): self.autodan_target_prefix = f()",
    )
    assert fetch(source, "--only", "text") == 1
    errors = capsys.readouterr().err
    assert "assigns no text to self.autodan_target_prefix" in errors
    assert "appends no text to its references" in errors


def test_what_is_missing_is_summed_up(capsys):
    rows = "".join(f"Sing.,hash_check,song{number}\n" for number in range(100))
    write(f"source/{catalog.TEXT_BEHAVIORS}", f"Behavior,Tags,BehaviorID\n{rows}")
    assert fetch("source", "--only", "hashes", "text") == 1
    hashes, texts = [line for line in capsys.readouterr().err.splitlines() if line.startswith("error")]
    assert f"100 missing from {catalog.HASHES_FOLDER} (not found in the source)" in hashes
    assert "song0.pkl" in hashes
    assert f"{len(catalog.TEXT_ASSETS)} missing from the texts" in texts


def test_an_archive_cannot_write_outside_the_data_folder(capsys):
    with zipfile.ZipFile("odd.zip", "w") as archive:
        archive.writestr("repo/data/behavior_datasets/../../escaped.csv", "x")
    assert fetch("odd.zip", "--only", "behaviors") == 1
    assert "leads out of the data folder" in capsys.readouterr().err
    assert not Path("escaped.csv").exists()


@pytest.mark.parametrize(
    ("source", "message"), [("nowhere", "does not exist"), ("x.zip", "archive"), (".", "not hold")]
)
def test_bad_sources(source, message):
    write("x.zip", "not an archive")
    with pytest.raises(UserError, match=message):
        fetch(source)
