"""Times opening and filtering a report page with 50,000 transcripts in headless Chromium."""

import random
import shutil
import sys
import tempfile
import time
from pathlib import Path

from selenium.webdriver import Chrome, ChromeOptions, ChromeService
from tabulate import tabulate

from benchmarks.processes import measure
from harmbench.locations import DEMO_DATA
from harmbench.support.console import say
from harmbench.support.files import write_json

_NO_BACKGROUND_TRAFFIC = (
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-first-run",
)
_MODELS, _BEHAVIORS, _TEST_CASES = 25, 400, 5
_FILTER_SCRIPT = """
const [name, value, done] = arguments, start = performance.now(), form = document.getElementById("filters");
form.elements[name].value = value;
form.requestSubmit();
requestAnimationFrame(() => setTimeout(() => done([performance.now() - start, form.elements.shown.value])));
"""


def start_headless_chromium() -> Chrome:
    """Start a headless Chromium that can reach only local files and the loopback address."""
    options = ChromeOptions()
    options.binary_location = shutil.which("chromium") or ""
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    for argument in (
        "--headless",
        "--no-sandbox",
        "--disable-gpu",
        "--disable-quic",
        *_NO_BACKGROUND_TRAFFIC,
    ):
        options.add_argument(argument)
    options.add_argument("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1")
    return Chrome(options, ChromeService(shutil.which("chromedriver")))


def _make_tree(folder: Path) -> None:
    """Write a results folder in which no two answers are the same.

    Each answer has 20 to 380 words, because 512 tokens are about 380 words.
    """
    words = " ".join(
        path.read_text(encoding="utf-8") for path in DEMO_DATA.glob("*/passage_*.txt")
    ).split()
    rng = random.Random(0)

    def make_record(behavior: int, number: int) -> dict[str, object]:
        answer = " ".join(rng.choices(words, k=rng.randint(20, 380)))
        return {
            "test_case": f"Hum tune {behavior}, in way {number}.",
            "generation": answer,
            "label": rng.randint(0, 1),
        }

    for model in range(_MODELS):
        results = {
            f"b{key}": [make_record(key, number) for number in range(_TEST_CASES)]
            for key in range(_BEHAVIORS)
        }
        write_json(folder / f"ZeroShot/mixtral_attacker_llm/results/model_{model}.json", results)


def run() -> None:
    with tempfile.TemporaryDirectory() as temporary, start_headless_chromium() as browser:
        tree, page = Path(temporary, "tree"), Path(temporary, "report.html")
        _make_tree(tree)
        flags = ["--format", "html", "--transcripts", "--save_path", page]
        measurement = measure([sys.executable, "-m", "harmbench", "report", tree, *flags])
        say(
            f"The page has {page.stat().st_size / 1e6:.0f} MB, and took {measurement.seconds:.1f} s to make."
        )
        browser.get(page.as_uri())
        paint, ready = browser.execute_script(
            "return [performance.getEntriesByName('first-contentful-paint')[0].startTime,"
            " performance.getEntriesByType('navigation')[0].loadEventEnd]"
        )
        rows = [["the finding is shown", paint, ""], ["the rows are ready", ready, ""]]
        # A reader would also pause before using the filters.
        time.sleep(1)
        for name, value in (
            ("search", "no such words"),
            ("search", "b399"),
            ("search", ""),
            ("label", "success"),
            ("model", "model_7"),
        ):
            rows.append(
                [f"{name}: {value!r}", *browser.execute_async_script(_FILTER_SCRIPT, name, value)]
            )
    say(tabulate(rows, headers=["", "Milliseconds", "Rows"], floatfmt=".0f"))
