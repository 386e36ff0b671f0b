"""The page as a person meets it: opened from disk, in Chromium, with no network."""

import os
import shutil
from types import SimpleNamespace
from urllib.parse import urlparse
from urllib.request import url2pathname

import pytest
from playwright.sync_api import sync_playwright

from finetune.artifacts.report import write_report
from tests.support.made_up_run import MARKUP, make_run

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
pytestmark = [pytest.mark.slow, pytest.mark.skipif(CHROMIUM is None, reason="needs `chromium` on PATH")]


@pytest.fixture(scope="module")
def opened(tmp_path_factory):
    # Moved after it is written, to a name that a URL must escape.
    written = write_report(make_run(tmp_path_factory.mktemp("written") / "run")).parent
    folder = written.rename(written.with_name("my run #2"))
    as_root = hasattr(os, "geteuid") and os.geteuid() == 0
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, chromium_sandbox=not as_root)
        seen = SimpleNamespace(page=browser.new_page(offline=True), folder=folder, requests=[], complaints=[])
        seen.page.on("request", lambda request: seen.requests.append(request.url))
        seen.page.on("console", lambda message: seen.complaints.append(message.text))
        seen.page.on("pageerror", lambda error: seen.complaints.append(error.message))
        seen.page.goto((folder / "report.html").as_uri())
        yield seen
        browser.close()


def chart(page, title):
    return page.locator(".chart").filter(has=page.get_by_role("heading", name=title, exact=True))


def test_every_chart_draws_its_curves_inside_its_frame(opened):
    expected = {
        "Held-out loss": 1,
        "Held-out loss by noise level": 3,
        "Training loss": 1,
        "Training loss by noise level": 2,
        MARKUP: 1,
        "Gradient norm": 2,
        "Learning rate": 1,
        "Seconds per step": 1,
        "Tokens per second": 1,
    }
    assert opened.page.locator(".chart h3").all_inner_texts() == list(expected)
    for title, count in expected.items():
        frame = chart(opened.page, title).locator("svg").bounding_box()
        lines = chart(opened.page, title).locator("polyline").all()
        assert len(lines) == count
        for line in lines:
            box = line.bounding_box()
            assert 0.7 * frame["width"] < box["width"] < frame["width"]
            assert frame["y"] < box["y"] < box["y"] + box["height"] < frame["y"] + frame["height"]
            assert line.evaluate("line => getComputedStyle(line).stroke") != "none"


def test_pointing_at_a_chart_reads_out_the_value(opened):
    held_out = chart(opened.page, "Held-out loss")
    assert not held_out.locator(".cursor").is_visible()
    held_out.locator("svg").hover()
    assert held_out.locator(".cursor").is_visible()
    assert held_out.locator(".where").inner_text() == "step 150"
    assert held_out.locator(".legend b").inner_text() == "0.3"
    opened.page.mouse.move(0, 0)
    assert held_out.locator(".legend b").inner_text() == "0.35"


def test_every_video_plays_once_it_is_in_view(opened):
    videos = opened.page.locator("video").element_handles()
    assert len(videos) == 9
    for video in videos:
        video.scroll_into_view_if_needed()
        opened.page.wait_for_function("video => video.currentTime > 0 && !video.paused", arg=video)
        assert video.evaluate("video => [video.videoWidth, video.videoHeight, video.error]") == [48, 34, None]


def test_the_videos_of_a_row_start_each_loop_together(opened):
    row = opened.page.locator(".gallery tr").last
    row.locator("video").first.scroll_into_view_if_needed()
    gap = row.evaluate(
        """async (row) => {
            const [early, late] = row.querySelectorAll("video");
            const next = (video) => new Promise((done) => (video.onplay = () => done(performance.now())));
            await new Promise((done) => early.addEventListener("timeupdate", () => early.paused || done()));
            early.currentTime = 0.6;
            late.currentTime = 0;
            const never = new Promise((done) => setTimeout(done, 30000, [0, 30000]));
            const [a, b] = await Promise.race([Promise.all([next(early), next(late)]), never]);
            return Math.abs(a - b);
        }"""
    )
    assert gap < 300  # milliseconds; left to themselves, they would stay 600 apart


def test_markup_in_captions_names_and_messages_stays_text(opened):
    page = opened.page
    for place in (".gallery th div", ".problem", ".notice", "#incidents td", "#suspects td", "#unused td"):
        assert any(MARKUP in text for text in page.locator(place).all_inner_texts()), place
    assert "<script>" in page.locator("#recipe pre").text_content()
    assert (page.locator("script").count(), page.locator("img").count()) == (1, 0)
    assert page.title() == "run · reeltune"


def test_links_lead_to_the_snapshots_and_videos(opened):
    def targets(selector):
        urls = opened.page.locator(selector).evaluate_all("links => links.map(link => link.href)")
        return [opened.folder / url2pathname(urlparse(url).path) for url in urls]

    assert [path.parent.name for path in targets(".gallery th a")] == ["step-000100", "step-000200", "step-000300"]
    assert [path.parent.name for path in targets("#best a")] == ["step-000200"]
    assert all(path.is_file() and path.is_relative_to(opened.folder) for path in targets("a"))


def test_nothing_is_fetched_but_the_run_s_videos(opened):
    opened.page.reload()
    opened.page.wait_for_function("() => document.querySelector('video').currentTime > 0")
    page = (opened.folder / "report.html").as_uri()
    assert page in opened.requests
    assert [
        url for url in opened.requests if url != page and not url.startswith((opened.folder / "samples").as_uri())
    ] == []
    assert opened.complaints == []  # where a load that the page's own policy blocked would show


def test_the_page_fits_a_phone(opened):
    opened.page.set_viewport_size({"width": 375, "height": 700})
    width = opened.page.evaluate("document.documentElement.scrollWidth")
    opened.page.set_viewport_size({"width": 1280, "height": 720})
    assert width <= 375
