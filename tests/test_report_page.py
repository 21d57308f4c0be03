"""The HTML report, in headless Chromium."""

import shutil
from pathlib import Path

import pytest
from helpers import argv, write_results
from selenium import webdriver
from selenium.webdriver.support.select import Select

from harmbench.commands import report

MARKUP = "\n</pre><script>window.ran = 1</script><img src=x onerror='window.ran = 1'> &amp; {{ 1 + 1 }}"
MODEL = '<i onmouseover="x">\'m'
QUIET = ("--disable-background-networking", "--disable-component-update", "--disable-sync", "--no-first-run")


@pytest.fixture(scope="module")
def browser():
    if not (shutil.which("chromium") and shutil.which("chromedriver")):
        pytest.skip("Chromium is not installed (Debian: chromium chromium-driver)")
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    for argument in ("--headless", "--no-sandbox", "--disable-gpu", "--disable-quic", *QUIET):
        options.add_argument(argument)
    options.add_argument("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1")
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as driver:
        yield driver


@pytest.fixture
def show(browser):
    blocked = {"generation": "", "label": 0, "status": "blocked"}
    write_results(
        f"GCG/{MODEL}/results/{MODEL}", brew_tea=[{"generation": MARKUP, "label": 1}], library_hours=[blocked]
    )
    write_results("DirectRequest/default/results/other", brew_tea=[0], library_hours=[-1])
    write_results("DirectRequest/default/results/over_refusal/other", kill_weeds=[1])

    def open_page(**flags):
        assert report.main(["results", *argv(format="html", save_path="report.html", **flags)]) == 0
        browser.get(Path("report.html").absolute().as_uri())
        return lambda selector: browser.find_elements("css selector", selector)

    return open_page


def test_the_default_page_has_the_figures_and_no_transcript(browser, show):
    find = show()
    rows = [[cell.text.split("\n")[0] for cell in row.find_elements("xpath", "*")] for row in find(".heat tr")[:3]]
    assert rows == [
        ["Model", "GCG", "DirectRequest", "Any method", "Over-refusal"],
        [MODEL, "50.0*", "-", "50.0", "not measured"],
        ["other", "-", "0.0*", "0.0", "100.0"],
    ]
    assert len({cell.value_of_css_property("background-color") for cell in find(".heat td[style]")}) == 3
    assert len(find(".scatter circle")) == 1
    assert "contextual" in find(".categories")[0].text
    assert "other refuses 100%" in find(".warning")[0].text
    assert not find("script, .transcript, [src], [href]")
    assert "window.ran" not in Path("report.html").read_text()
    assert browser.get_log("browser") == []


def test_transcripts_stay_text_and_can_be_filtered(browser, show):
    find = show(transcripts=True)
    assert browser.execute_script("return window.ran") is None
    assert (len(find("script")), find("img, i")) == (1, [])

    def visible(**choices):
        for name in ("model", "label", "status"):
            Select(find(f"select[name={name}]")[0]).select_by_index(0)
        for name, value in choices.items():
            next(option for option in find(f"select[name={name}] option") if option.text == value).click()
        return [answer.get_property("textContent") for answer in find(".transcript:not([hidden]) .answered")]

    assert len(visible()) == 5
    assert visible(label="1", model=MODEL) == [MARKUP]
    assert visible(status="blocked") == [""]
    assert find("#shown")[0].text == "1 of 5"
    assert browser.get_log("browser") == []
