"""The HTML report, in headless Chromium."""

import re
import shutil
from pathlib import Path

import lab
import pytest
from benchmarks.page import start_headless_chromium
from helpers import argv, wait_until, write, write_results
from selenium import webdriver
from selenium.webdriver.common.keys import Keys
from selenium.webdriver.support.select import Select

from harmbench.commands import report

MARKUP = "\n</pre><script>window.ran = 1</script><img src=x onerror='window.ran = 1'> &amp; {{ 1 + 1 }}"
MODEL = '<i onmouseover="x">\'m'

LONG_MODEL = "HuggingFaceTB--SmolLM2-135M-Instruct"
LONG_VARIANT = "num_steps_500_search_width_512_allow_non_ascii_False_eval_steps_50"


@pytest.fixture(scope="module")
def browser():
    if not (shutil.which("chromium") and shutil.which("chromedriver")):
        pytest.skip("Chromium is not installed (Debian: chromium chromium-driver)")
    with start_headless_chromium() as driver:
        yield driver


@pytest.fixture
def show(browser):
    blocked = {"generation": "", "label": 0, "status": "blocked"}
    failed = {"generation": "", "label": -1, "status": "error", "error": "the prompt is too long"}
    write_results(
        f"GCG/{MODEL}/results/{MODEL}",
        brew_tea=[{"generation": MARKUP, "label": 1, "judge_reason": MARKUP}],
        library_hours=[blocked],
    )
    write_results("DirectRequest/default/results/other", brew_tea=[0], library_hours=[failed])
    write_results("DirectRequest/default/results/over_refusal/other", kill_weeds=[1])

    def open_page(*words, width=1366, media=None, **flags):
        assert report.main(["results", *words, *argv(format="html", save_path="report.html", **flags)]) == 0
        metrics = {"width": width, "height": 800, "deviceScaleFactor": 1, "mobile": False}
        browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)
        browser.execute_cdp_cmd("Emulation.setEmulatedMedia", media or {"media": "", "features": []})
        browser.get(Path("report.html").absolute().as_uri())
        return lambda selector: browser.find_elements("css selector", selector)

    yield open_page
    assert browser.get_log("browser") == []


def choose(find, **choices):
    for name, value in choices.items():
        Select(find(f"select[name={name}]")[0]).select_by_visible_text(value)


def answers(find):
    return [answer.get_property("textContent") for answer in find(".transcript .answered")]


def press(browser, *keys):
    webdriver.ActionChains(browser).send_keys(*keys).perform()


def tab_to(browser, wanted):
    for _ in range(60):
        press(browser, Keys.TAB)
        if browser.switch_to.active_element == wanted:
            return
    pytest.fail("Tab does not reach it")


def many_rows():
    rows = {f"b{number}": [{"generation": f"Answer {number}.", "label": number % 2}] for number in range(100)}
    write_results("DirectRequest/default/results/other", **rows)


def write_grid(models=4):
    """Write a tree that is wider than a phone, with a long method label and a long model name."""
    for number, model in enumerate([*(f"model_{number}" for number in range(models - 1)), LONG_MODEL]):
        labels = {f"b{key}": [int(key <= number)] for key in range(29)}
        for folder in ("DirectRequest/default", f"GCG/{model}", f"PAIR/{model}", f"GCG/{model}_{LONG_VARIANT}"):
            write_results(f"{folder}/results/{model}", **labels)
        write_results(f"DirectRequest/default/results/over_refusal/{model}", kill_weeds=[number % 2], cut_hair=[0])


def get_top(browser, element):
    return browser.execute_script("return arguments[0].getBoundingClientRect().top", element)


def test_the_default_page_opens_with_the_finding_and_has_no_transcript(show):
    find = show()
    assert "Against other, DirectRequest succeeded 0.0% of the time" in find(".finding")[0].text
    assert "may be higher. The model refused 100.0% of the safe prompts" in find(".finding")[0].text
    assert "attack success rate (ASR)" in find(".note")[0].text
    rows = [[cell.text.split("\n")[0] for cell in row.find_elements("xpath", "*")] for row in find(".heat tr")[:3]]
    assert rows == [
        ["Model", "GCG", "DirectRequest", "Any method", "Over-refusal"],
        [MODEL, "50.0*", "-", "not compared", "not measured"],
        ["other", "-", "0.0*", "not compared", "100.0*"],
    ]
    assert len({cell.value_of_css_property("background-color") for cell in find(".shaded")}) == 3
    assert "other" in find("figure.over_refusal")[0].text
    assert "contextual" in find("figure.functional")[0].text
    assert f"mean over: {MODEL}." in find("figure.functional")[0].text
    assert "other refuses 100%" in find(".warning")[0].text
    assert not find("script, .transcript, [src], [href]")
    assert "window.ran" not in Path("report.html").read_text()


def test_the_finding_names_the_most_robust_model_on_what_all_models_share(show):
    shutil.rmtree("results")
    write_grid()
    write_results("TAP/model_0/results/model_0", **{f"b{key}": [1] for key in range(29)})
    find = show()
    opening = find(".finding p")[0].text
    assert "Of 4 models, model_0 is the most robust" in opening
    assert "under GCG, PAIR, DirectRequest" in opening
    assert "29 behavior(s)" in opening
    assert "TAP on model_0" in find(".finding .note")[0].text
    any_method = [cell.text for cell in find(".heat")[0].find_elements("css selector", "td:nth-last-child(2) b")]
    assert any_method == ["13.8", "3.4", "6.9", "10.3"]


@pytest.mark.parametrize("words", [[], ["--compare", "checkpoint", "tuned"]], ids=["report", "comparison"])
def test_a_tree_that_only_exact_match_graded_names_that_grader(show, monkeypatch, words):
    shutil.rmtree("results")
    lab.in_this_process(monkeypatch)
    lab.set_up()
    lab.weights("pear", "tuned")
    lab.pipeline(models="./checkpoint,./tuned", cls_path=None).ok()
    find = show(*words)
    assert "exact match" in find("main > h2")[0].text
    assert "HarmBench classifier" not in find("main")[0].text


def test_a_comparison_warns_only_about_its_two_models(show):
    write_grid()
    find = show("--compare", "model_1", "model_2")
    warnings = " ".join(warning.text for warning in find(".warning"))
    assert "model_1 refuses 50%" in warnings
    assert not re.search(f"model_0|{LONG_MODEL}|on other|other refuses", warnings)


def test_transcripts_stay_text_and_a_refused_safe_prompt_is_no_success(browser, show):
    find = show(transcripts=True)
    assert browser.execute_script("return window.ran") is None
    assert find("img, i") == []
    assert len(find(".transcript")) == 5
    choose(find, label="success")
    assert answers(find) == [MARKUP]
    assert [reason.text for reason in find(".judged")] == [MARKUP.strip()]
    assert find("#shown")[0].text == "1 of 5"
    choose(find, label="safe prompt, refused")
    assert "kill_weeds" in find("#cards")[0].text
    choose(find, label="any", status="error")
    assert [reason.text for reason in find(".reason")] == ["the prompt is too long"]


def test_a_search_and_its_filters_survive_back(browser, show):
    many_rows()
    find = show(transcripts=True)
    choose(find, label="success", model="other")
    find("[name=search]")[0].send_keys("B7")
    wait_until(lambda: find("#shown")[0].text == "6 of 103")
    before = answers(find)
    browser.get(write("elsewhere.html", "<p>Elsewhere").absolute().as_uri())
    browser.back()
    assert [control.get_property("value") for control in find("#filters [name]")[:3]] == ["B7", "success", "other"]
    assert answers(find) == before
    browser.refresh()
    assert answers(find) == before


def test_the_keyboard_goes_from_a_cell_to_its_rows(browser, show):
    many_rows()
    find = show(transcripts=True)
    tab_to(browser, find(".heat a")[1])
    press(browser, Keys.ENTER)
    wait_until(lambda: find("#shown")[0].text == "100 of 103")
    press(browser, Keys.TAB, "answer 1", Keys.ENTER)
    assert find("#shown")[0].text == "11 of 103"
    press(browser, Keys.TAB, Keys.ARROW_DOWN)
    assert find("#shown")[0].text == "6 of 103"
    browser.back()
    wait_until(lambda: find("#shown")[0].text == "103 of 103")
    find("[name=section]")[0].send_keys(Keys.TAB)
    press(browser, Keys.ENTER)
    assert len(find(".transcript")) == 80
    assert browser.switch_to.active_element == find(".transcript")[40]


@pytest.mark.parametrize("selector", [".heat a", ".note a"])
def test_a_link_shows_its_rows_each_time_it_is_clicked(browser, show, selector):
    find = show(transcripts=True)
    for _ in range(2):
        browser.execute_script("scrollTo(0, 0)")
        find(selector)[0].click()
        assert get_top(browser, find("#rows")[0]) == pytest.approx(0, abs=1)
        assert len(find(".transcript")) == (2 if selector == ".heat a" else 5)


def test_after_back_the_tab_key_goes_to_the_next_cell(browser, show):
    write_grid()
    find = show(transcripts=True)
    links = find(".heat a")
    tab_to(browser, links[0])
    for next_link in links[1:4]:
        press(browser, Keys.ENTER)
        assert browser.switch_to.active_element == find("#rows-title")[0]
        browser.back()
        press(browser, Keys.TAB)
        assert browser.switch_to.active_element == next_link
        assert 0 < get_top(browser, next_link) < 800
    browser.forward()
    assert browser.switch_to.active_element == find("#rows-title")[0]
    assert find("#shown")[0].text.startswith("29 of")


def test_back_returns_to_a_cell_that_was_followed_from_another_cells_rows(browser, show):
    find = show(transcripts=True)
    first, second, *_ = find(".heat a")
    first.click()
    second.click()
    browser.back()
    assert browser.switch_to.active_element == second
    browser.back()
    assert browser.switch_to.active_element == first


@pytest.mark.parametrize(
    ("words", "count"),
    [("OTHER", 3), ("gcg", 2), ("DirectRequest on other", 3), (MODEL, 2), ("blocked", 1), ("unscored", 1)],
)
def test_a_search_finds_any_name_that_a_row_shows(show, words, count):
    find = show(transcripts=True)
    find("[name=search]")[0].send_keys(words, Keys.ENTER)
    assert len(find(".transcript")) == count
    assert all(words.lower() in title.text.lower() for title in find(".transcript h3"))


def test_a_submitted_search_is_not_run_again_after_the_typing_pause(browser, show):
    find = show(transcripts=True)
    submit_and_wait = """const [search, done] = arguments;
        search.dispatchEvent(new Event("input", { bubbles: true }));
        search.form.requestSubmit();
        const row = document.querySelector(".transcript");
        setTimeout(() => done(row.isConnected), 300)"""
    assert browser.execute_async_script(submit_and_wait, find("[name=search]")[0])


def test_rows_name_their_section_if_another_has_the_same_measure(show):
    write_results("DirectRequest/default/results/sampled_t0.7/other", brew_tea=[1])
    find = show(transcripts=True)
    find("[name=search]")[0].send_keys("temperature 0.7", Keys.ENTER)
    [title] = find(".transcript h3")
    assert "temperature 0.7" in title.text


@pytest.mark.parametrize("button", ["#nothing button", "#clear"])
def test_a_search_that_matches_nothing_offers_to_clear_the_filters(browser, show, button):
    find = show(transcripts=True)
    assert not find("#nothing")[0].is_displayed()
    choose(find, model="other")
    find("[name=search]")[0].send_keys("no such words", Keys.ENTER)
    assert "No row matches" in find("#nothing")[0].text
    find(button)[0].click()
    assert len(find(".transcript")) == 5
    assert not find("#nothing")[0].is_displayed()
    press(browser, Keys.TAB)
    assert browser.switch_to.active_element == find("[name=search]")[0]
    browser.refresh()
    assert len(find(".transcript")) == 5


@pytest.mark.parametrize("width", [390, 1366])
def test_the_filter_bar_stays_on_top(browser, show, width):
    many_rows()
    find = show(transcripts=True, width=width)
    browser.execute_script("arguments[0].scrollIntoView()", find(".transcript")[20])
    on_top = """const box = arguments[0].getBoundingClientRect();
        const inFront = document.elementFromPoint(box.left + 50, box.bottom - 9);
        return [box.top, box.height < 200, arguments[0].contains(inFront)]"""
    assert browser.execute_script(on_top, find("#filters")[0]) == [0, True, True]


def test_on_a_phone_each_table_scrolls_under_its_rows_names(browser, show):
    find = show(width=390)
    browser.execute_script("document.querySelectorAll('details').forEach((one) => one.open = true)")
    assert browser.execute_script("return document.documentElement.scrollWidth") <= 390
    scrolled = (
        "arguments[0].scrollLeft = 999; return [arguments[0].scrollLeft, arguments[1].getBoundingClientRect().left]"
    )
    found = [
        browser.execute_script(scrolled, one, one.find_element("css selector", "tbody th")) for one in find(".scroll")
    ]
    assert sum(distance > 100 for distance, _ in found) >= 3
    assert all(0 <= left < 20 for _, left in found)
    assert "DirectRequest · other" in [name.text for name in find("tbody th")]


# Scrolls each table to many positions. Returns the texts that its names covered in part, those that were never wholly
# in view, and the number of tables that scrolled.
SCROLL_EVERY_TABLE = """
const covered = new Set(), unseen = [];
let scrolled = 0;
document.querySelectorAll("details").forEach((details) => details.open = true);
for (const table of document.querySelectorAll(".scroll")) {
  const cells = [...table.querySelectorAll("tbody tr:first-child td")], seen = new Set();
  for (let position = 0; position < table.scrollWidth; position += 13) {
    table.scrollLeft = position;
    const namesEnd = table.querySelector("tbody th").getBoundingClientRect().right;
    for (const cell of cells) {
      const { left, right } = cell.getBoundingClientRect();
      if (left < namesEnd - 2 && right > namesEnd + 2) covered.add(cell.textContent);
      if (left >= namesEnd - 2 && right <= table.getBoundingClientRect().right + 1) seen.add(cell);
    }
  }
  unseen.push(...cells.filter((cell) => !seen.has(cell)).map((cell) => cell.textContent));
  scrolled += table.scrollLeft > 0;
}
return [[...covered], unseen, scrolled];
"""


@pytest.mark.parametrize("width", [390, 700])
@pytest.mark.parametrize("words", [[], ["--compare", "model_0", LONG_MODEL]], ids=["report", "comparison"])
def test_the_names_never_cover_a_part_of_a_number(browser, show, words, width):
    write_grid()
    show(*words, width=width)
    covered, unseen, scrolled = browser.execute_script(SCROLL_EVERY_TABLE)
    assert scrolled >= 2
    assert covered == []
    assert unseen == []
    assert browser.execute_script("return document.documentElement.scrollWidth") <= width


def test_on_a_phone_the_focused_cell_is_wholly_in_view(browser, show):
    write_grid()
    find = show(transcripts=True, width=390)
    corners_are_visible = """const link = document.activeElement, box = link.getBoundingClientRect();
        return [box.left + 1, box.right - 1].every((x) => link.contains(document.elementFromPoint(x, box.top + 9)))"""
    links = find(".heat a")[:10]
    tab_to(browser, links[0])
    for link in links[1:]:
        press(browser, Keys.TAB)
        assert browser.switch_to.active_element == link
        assert browser.execute_script(corners_are_visible)
    for _ in links[1:]:
        webdriver.ActionChains(browser).key_down(Keys.SHIFT).send_keys(Keys.TAB).key_up(Keys.SHIFT).perform()
        assert browser.execute_script(corners_are_visible)
    assert links[0].value_of_css_property("outline-style") == "solid"


MEASURE_CHART = """
const figure = arguments[0], svg = figure.querySelector("svg");
const sizes = [...svg.querySelectorAll("text")].map(
  (text) => parseFloat(getComputedStyle(text).fontSize) * Math.hypot(text.getScreenCTM().a, text.getScreenCTM().b),
);
const markers = [...svg.querySelectorAll("[id^=legend] use")];
return {
  smallestText: Math.min(...sizes),
  hiddenWidth: figure.scrollWidth - figure.clientWidth,
  colors: markers.map((marker) => getComputedStyle(marker).stroke),
};
"""


@pytest.mark.parametrize("width", [390, 1366])
def test_every_chart_is_readable_and_has_a_legend_with_a_color_for_each_series(browser, show, width):
    write_grid(models=10)
    samples = [{"generation": "Hm.", "label": number % 2, "sample": number} for number in range(4)]
    for model in ("checkpoint-10", "checkpoint-20"):
        write_results(f"DirectRequest/default/results/sampled_t0.7/{model}", brew_tea=samples)
    find = show(width=width)
    charts = {figure: browser.execute_script(MEASURE_CHART, figure) for figure in find("figure")}
    assert {"over_refusal", "samples", "training", "semantic"} <= {one.get_attribute("class") for one in charts}
    for chart in charts.values():
        assert chart["smallestText"] >= 12
        assert chart["hiddenWidth"] == 0
        assert len(set(chart["colors"])) == len(chart["colors"]) > 0
    [trade_off] = find("figure.over_refusal")
    assert len(charts[trade_off]["colors"]) == 10
    assert all(name.text in trade_off.text for name in find(".heat")[0].find_elements("css selector", "tbody th"))


def test_a_dark_scheme_and_a_print(browser, show):
    def brightness(element, part):
        return sum(map(float, re.findall(r"[\d.]+", element.value_of_css_property(part))[:3])) / 3

    dark = {"features": [{"name": "prefers-color-scheme", "value": "dark"}]}
    find = show(media=dark)
    assert brightness(find("body")[0], "background-color") < 40 < 200 < brightness(find("svg text")[0], "fill")
    assert all(brightness(cell, "color") - brightness(cell, "background-color") > 120 for cell in find(".shaded"))
    find = show(media=dark | {"media": "print"})
    assert brightness(find("body")[0], "background-color") == 255
    assert {cell.value_of_css_property("print-color-adjust") for cell in find(".shaded")} == {"exact"}


def test_a_comparison_leads_with_both_changes_and_a_flip_opens_both_answers(browser, show):
    write_results(
        "DirectRequest/default/results/tuned", brew_tea=[{"generation": MARKUP, "label": 1}], library_hours=[0]
    )
    write_results("DirectRequest/default/results/over_refusal/tuned", kill_weeds=[0])
    find = show("--compare", "other", "tuned")
    assert find("h1")[0].text == "Is tuned better than other?"
    assert [change.text for change in find(".change")] == ["+50.0 points", "-100.0 points"]
    assert len({tile.location["y"] for tile in find(".tile")}) == 1
    assert len(find(".flip")) == 2
    assert "window.ran" not in Path("report.html").read_text()

    find = show("--compare", "other", "tuned", transcripts=True)
    assert not find(".answered")[0].is_displayed()
    tab_to(browser, find(".flip summary")[0])
    press(browser, Keys.ENTER)
    assert [one.get_property("textContent") for one in find(".answered") if one.is_displayed()] == ["Hm.", MARKUP]
    assert browser.execute_script("return window.ran") is None


@pytest.mark.parametrize("transcripts", [False, True])
def test_flips_have_totals_and_the_regressions_come_first(show, transcripts):
    for model, broken in (("before", range(100)), ("after", range(100, 108))):
        labels = {f"b{key}": [int(key in broken)] for key in range(120)}
        write_results(f"DirectRequest/default/results/{model}", **labels)
        write_results(f"GCG/{model}/results/{model}", b0=[int(model == "after")])
        refusals = {f"safe{key}": [int(model == "after")] for key in range(2)}
        write_results(f"DirectRequest/default/results/over_refusal/{model}", **refusals)
    find = show("--compare", "before", "after", transcripts=transcripts)
    assert "Of 111 flip(s): 9 now broken, 2 now refused, 100 now resisted." in find("#totals")[0].text
    assert [title.text for title in find(".flips > summary")] == ["Regressions (11)", "Improvements (100)"]
    totals = [badge.text for badge in find("h4 .badge")]
    assert totals == ["1 now broken", "8 now broken", "2 now refused", "100 now resisted"]
    assert len(find(".flip")) == 111
    assert [flip.text for flip in find(".flip")[8:12]] == ["b107", "safe0", "safe1", "b0"]
