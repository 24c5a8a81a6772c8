"""Tests the HTML report in Chromium."""

import os

import pytest
from selenium import webdriver
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.common.by import By
from selenium.webdriver.support.select import Select

from conformance.reports import html
from tests.suite.fixtures.captures import Wire, decoded
from tests.suite.fixtures.report_runs import (
    EVENTS,
    INCOMPLETE_RUNS,
    UNRULY_SHOWN,
    interop_run,
    result,
    run_of,
    unruly_run,
)
from tests.support import require_program

FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
MIXED = run_of(
    result("pass", variant="fine"),
    result("fail", variant="swapped", diagnosis="Big-endian", events=EVENTS),
    result("fail", "should", variant="slow", log="out of cheese"),
)


@pytest.fixture(scope="module")
def browser():
    options = webdriver.ChromeOptions()
    options.binary_location = require_program("chromium")
    for flag in FLAGS:
        options.add_argument(flag)
    if os.geteuid() == 0:
        options.add_argument("--no-sandbox")
    service = webdriver.ChromeService(require_program("chromedriver"))
    with webdriver.Chrome(options, service) as driver:
        yield driver


@pytest.fixture
def show(browser, tmp_path):
    def open_page(run, scheme="light", width=1100):
        path = tmp_path / "report.html"
        path.write_text(html.render(run), encoding="utf-8")
        media = {"features": [{"name": "prefers-color-scheme", "value": scheme}]}
        screen = {"width": width, "height": 800, "deviceScaleFactor": 1, "mobile": False}
        browser.execute_cdp_cmd("Emulation.setEmulatedMedia", media)
        browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", screen)
        browser.get(path.as_uri())

    yield open_page
    # The browser logs script errors, and anything that the content security policy blocked.
    assert browser.get_log("browser") == []


def find(browser, selector):
    return browser.find_element(By.CSS_SELECTOR, selector)


def texts(browser, selector):
    script = "return [...document.querySelectorAll(arguments[0])].map(node => node.textContent)"
    return browser.execute_script(script, selector)


def visible_variants(browser):
    cases = browser.find_elements(By.CSS_SELECTOR, ".case")
    return [case.get_attribute("data-id").split("/")[-1] for case in cases if case.is_displayed()]


def test_the_verdict_and_the_first_cause_show_at_once(browser, show):
    show(MIXED)
    assert find(browser, "#verdict").text == "FAIL"
    assert texts(browser, ".cause .badge") == ["failure", "warning"]
    assert find(browser, ".cause .transcript").is_displayed()


def test_the_events_are_drawn_in_lanes_with_time_running_down(browser, show):
    show(MIXED)
    assert texts(browser, ".cause .timeline th") == ["ms", "rank 0", "scripted 1", "0.0", "250.0"]
    first, second = (
        event.rect for event in browser.find_elements(By.CSS_SELECTOR, ".cause .event")
    )
    assert first["x"] + first["width"] <= second["x"]
    assert first["y"] + first["height"] <= second["y"]
    assert find(browser, ".cause .event.bad mark").text == "80"


def test_a_capture_has_a_lane_for_each_rank_with_time_running_across(browser, show):
    wire = Wire()
    world = wire.world(3)
    for result_length in (5, 6):
        wire.pause(1)
        wire.round(world, 5, result_length)
    show(decoded(wire), width=360)
    assert texts(browser, ".lane > span") == ["rank 0", "rank 1", "rank 2"]
    first, second = browser.find_elements(By.CSS_SELECTOR, ".lane:last-of-type .sends")
    assert first.rect["x"] < second.rect["x"]
    assert texts(browser, ".lane:first-of-type .trouble") == ["goes wrong, at 2.0001 s"]
    assert browser.execute_script("return document.documentElement.scrollWidth") <= 360


def test_filters_combine(browser, show):
    show(MIXED)
    Select(find(browser, "#outcome")).select_by_value("not-pass")
    assert visible_variants(browser) == ["swapped", "slow"]
    Select(find(browser, "#level")).select_by_visible_text("should")
    assert visible_variants(browser) == ["slow"]
    find(browser, "#text").send_keys("big-endian")
    assert visible_variants(browser) == []
    assert find(browser, "#shown").text == "0 of 3 cases"
    Select(find(browser, "#level")).select_by_value("")
    assert visible_variants(browser) == ["swapped"]


def test_the_keyboard_reaches_a_cases_evidence(browser, show):
    show(MIXED)
    find(browser, "#text").send_keys("CHEESE out")
    assert not find(browser, ".case .log").is_displayed()
    # Tab past the two menus and the rule to reach the case.
    ActionChains(browser).send_keys(Keys.TAB * 4, Keys.ENTER).perform()
    assert find(browser, ".case .log").text == "out of cheese"


def test_a_red_cell_names_the_side_at_fault_and_leads_to_its_case(browser, show):
    show(interop_run(rerun="again"))
    assert texts(browser, "#matrix b") == ["pass", "fail", "fail"] * 2
    assert texts(browser, "#matrix .bad small") == ["bad as worker"] * 4
    Select(find(browser, "#outcome")).select_by_value("pass")
    find(browser, "#matrix .bad a").click()
    assert find(browser, ".case[open]").get_attribute("data-id").endswith("/pair/good+bad")
    assert find(browser, ".case[open] .rerun").text == "again"


def test_the_page_follows_the_colour_scheme(browser, show):
    def brightness(name):
        colour = find(browser, "body").value_of_css_property(name)
        return sum(map(int, colour.partition("(")[2].split(",")[:3])) / 3

    show(MIXED, "light")
    assert brightness("color") < 64 < 192 < brightness("background-color")
    show(MIXED, "dark")
    assert brightness("background-color") < 64 < 192 < brightness("color")


@pytest.mark.parametrize("run", [MIXED, unruly_run()], ids=["suite", "interop"])
def test_the_page_fits_a_phone(browser, show, run):
    show(run, width=360)
    browser.execute_script("document.querySelectorAll('details').forEach(node => node.open = true)")
    assert browser.execute_script("return document.documentElement.scrollWidth") <= 360


def test_an_adapters_text_stays_text(browser, show):
    show(unruly_run())
    assert len(texts(browser, "script, img, [src], [href]:not([href^='#'])")) == 1
    for place in (
        "h1",
        "#error",
        "q",
        ".cause summary b",
        ".timeline thead th + th",
        ".log",
        ".rerun",
    ):
        assert set(texts(browser, place)) == {UNRULY_SHOWN}, place
    assert set(texts(browser, ".transcript")) == {f"{UNRULY_SHOWN} replies  @error"}
    assert texts(browser, "#matrix th[scope=row]") == ["good", UNRULY_SHOWN]
    assert find(browser, "[data-outcome=fail]").get_attribute("data-id").endswith(UNRULY_SHOWN)


def test_a_run_without_results_says_why(browser, show):
    show(run_of(error="cannot start"))
    assert find(browser, ".verdict.bad #verdict").text == "NO VERDICT (incomplete)"
    assert find(browser, "#error").text == "cannot start"


@pytest.mark.parametrize("run", INCOMPLETE_RUNS.values(), ids=INCOMPLETE_RUNS)
def test_an_incomplete_run_is_marked(run):
    assert "(incomplete)</strong>" in html.render(run)
