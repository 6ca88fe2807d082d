"""Tests of the dashboard in headless Chromium, on a run with a failed tile."""

import shlex
import shutil
from datetime import UTC, datetime, timedelta

import pytest
from playwright.sync_api import expect

import treecensus
from testkit.services import HTML_SCENE_NAME, add_attempt, open_browser_page, serve_in_subprocess
from treecensus.pipeline.plan import Run

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def store_copy(store, tmp_path_factory):
    return shutil.copytree(store, tmp_path_factory.mktemp("browser") / "a store")


@pytest.fixture(scope="module")
def _session(store_copy):
    with (
        serve_in_subprocess(
            store_copy, "--argo-url=https://argo.example/workflows/trees"
        ) as server,
        open_browser_page() as page,
    ):
        yield page, str(server.base_url)


@pytest.fixture
def page_opener(_session):
    """Yield a page opener; script errors and failed or external requests fail the test."""
    (page, url), errors = _session, []
    listeners = {
        "pageerror": lambda error: errors.append(error),
        "console": lambda message: message.type == "error" and errors.append(message.text),
        "request": lambda request: request.url.startswith(url) or errors.append(request.url),
    }
    for event, listener in listeners.items():
        page.on(event, listener)

    def open_page(fragment=""):
        page.goto("about:blank")
        page.goto(f"{url}/#{fragment}")
        return page

    yield open_page
    for event, listener in listeners.items():
        page.remove_listener(event, listener)
    assert errors == []


def get_map_centre(page):
    bounds = page.locator("#map").bounding_box()
    return bounds["x"] + bounds["width"] / 2, bounds["y"] + bounds["height"] / 2


def click_map(page, offset_x):
    x, y = get_map_centre(page)
    page.mouse.click(x + offset_x, y)


def test_run_list_links_to_failure_details(page_opener, store_copy, cli):
    page = page_opener()
    expect(page.locator("tr", has_text="good")).to_contain_text("complete")
    expect(page.locator("tr", has_text="mixed")).to_contain_text("1 of 2")
    page.get_by_role("link", name="mixed").click()
    expect(page.locator("#map")).to_have_attribute("data-tiles", "2")
    click_map(page, -30)
    expect(page.locator("aside h2")).to_contain_text("N37W120")
    expect(page.locator("p.error")).to_contain_text("Could not read")
    # The filename contains HTML, which must be escaped.
    expect(page.locator("p.error")).to_contain_text(HTML_SCENE_NAME)
    expect(page.locator(".scenes")).to_contain_text(HTML_SCENE_NAME)
    assert (page.locator("aside img").count(), page.title()) == (0, "mixed · treecensus")
    first_command = page.locator("pre.command").inner_text().partition(" &&")[0]
    assert cli(*shlex.split(first_command)[1:])[0] == 1
    expect(page.locator("aside")).to_contain_text("Attempt 2: failed")


def test_run_page_updates_live_and_shows_stalled_attempt(page_opener, store, store_copy):
    treecensus.plan(
        "dead-trees",
        imagery=store.parent / "good",
        store=store_copy,
        name="live",
        year=2020,
        min_area_m2=9,
    )
    treecensus.step("mosaic", store_copy, "live")
    treecensus.step("infer", store_copy, "live")
    page = page_opener("run=live&tile=N37W119")
    step = page.locator(".step", has_text="postprocess")
    expect(step).to_contain_text("pending")
    heartbeat_time = datetime.now(UTC) - timedelta(minutes=10)
    add_attempt(
        Run.open(str(store_copy), "live"),
        "N37W119",
        "postprocess",
        heartbeat_time,
        heartbeat_time,
        argo_node="w-1",
    )
    expect(step).to_contain_text("stalled")
    expected_href = "https://argo.example/workflows/trees/w?nodeId=w-1"
    expect(step.get_by_role("link", name="Argo")).to_have_attribute("href", expected_href)
    treecensus.step("postprocess", store_copy, "live")
    expect(page.locator(".head")).to_contain_text("1 of 1")
    expect(step).to_contain_text("Attempt 1: lost")


def test_results_view_shows_legends_and_swipe_comparison(page_opener, store_copy):
    page = page_opener("run=good&view=results")
    count = treecensus.status(store_copy, "good").totals["dead_trees"]
    expect(page.locator("aside")).to_contain_text(f"{count} in view")
    swatch = page.locator(".legend-entry", has_text="brown").locator("i")
    expect(swatch).to_have_css("background-color", "rgb(255, 138, 43)")
    expect(page.locator(".ticks")).to_contain_text("trees per cell")
    page.locator("select[name=layer]").select_option("dead-canopy-pct-100m")
    expect(page.locator(".ticks")).to_contain_text("%")
    page.locator("select[name=other]").select_option("mixed")
    for side, run in (("left", "good"), ("right", "mixed")):
        for layer in ("imagery", "dead-canopy-pct-100m"):
            selector = f".leaflet-{side}-pane .leaflet-tile-loaded[src*='{run}/layers/{layer}']"
            expect(page.locator(selector).first).to_be_attached()
    left_pane = page.locator(".leaflet-left-pane")
    initial_clip = left_pane.evaluate("pane => pane.style.clip")
    x, y = get_map_centre(page)
    page.mouse.move(x, y)
    page.mouse.down()
    page.mouse.move(x + 200, y, steps=4)
    page.mouse.up()
    assert page.get_by_label("Swipe", exact=True).evaluate("input => input.valueAsNumber") > 0.65
    assert left_pane.evaluate("pane => pane.style.clip") != initial_clip
