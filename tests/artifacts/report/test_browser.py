"""The page as a person meets it: opened from disk, in Chromium, with no network."""

import os
import shutil
from types import SimpleNamespace
from urllib.parse import urlparse
from urllib.request import url2pathname

import numpy as np
import pytest
from playwright.sync_api import sync_playwright

from finetune.artifacts.report import write_comparison, write_report
from finetune.artifacts.run_folder import RunFolder
from tests.support.made_up_run import MARKUP, PROMPTS, make_experts_run, make_run, make_sound_run, update

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
pytestmark = [pytest.mark.slow, pytest.mark.skipif(CHROMIUM is None, reason="needs `chromium` on PATH")]


@pytest.fixture(scope="module")
def browser():
    as_root = hasattr(os, "geteuid") and os.geteuid() == 0
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, chromium_sandbox=not as_root)
        yield browser
        browser.close()


def visit(browser, path):
    seen = SimpleNamespace(page=browser.new_page(offline=True), folder=path.parent, requests=[], complaints=[])
    seen.page.on("request", lambda request: seen.requests.append(request.url))
    seen.page.on("console", lambda message: seen.complaints.append(message.text))
    seen.page.on("pageerror", lambda error: seen.complaints.append(error.message))
    seen.page.goto(path.as_uri())
    return seen


@pytest.fixture(scope="module")
def opened(browser, tmp_path_factory):
    # Moved after it is written, to a name that a URL must escape.
    written = write_report(make_run(tmp_path_factory.mktemp("written") / "run")).parent
    folder = written.rename(written.with_name("my run #2"))
    seen = visit(browser, folder / "report.html")
    yield seen
    seen.page.close()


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


def test_a_live_report_shows_its_experts_and_inputs_and_refreshes_itself(browser, tmp_path):
    run = make_experts_run(tmp_path / "run", state="running")
    seen = visit(browser, write_report(run))
    page = seen.page
    assert page.locator("#epoch").inner_text().split() == ["Epoch", "12.5", "of", "25"]
    assert page.locator(".expert dt").all_inner_texts() == ["Loss, high noise", "Loss, low noise"]
    assert page.locator(".expert dd:last-child").all_inner_texts() == ["held out 0.4", "held out 0.1333"]
    assert page.locator("#hard-files code").first.inner_text() == "clips/00007.mp4"
    row = page.locator(".gallery tbody").first
    row.scroll_into_view_if_needed()
    assert row.locator("figcaption").all_inner_texts() == ["control", MARKUP[:39] + "…"]
    page.wait_for_function("() => document.querySelector('.inputs video').currentTime > 0")
    page.wait_for_function("() => document.querySelector('.inputs img').naturalWidth === 32")
    assert row.locator(".inputs video").bounding_box()["y"] == row.locator("video").last.bounding_box()["y"]
    page.locator("#samples .scroll").evaluate("pane => pane.scrollTo(pane.scrollWidth, 0)")
    assert row.locator(".inputs video").bounding_box()["x"] > row.locator("th").bounding_box()["x"] + 170

    page.clock.install()
    page.reload()
    page.locator("#recipe summary").click()
    page.locator("#hard-files .scroll").evaluate("pane => pane.scrollTo(0, 20)")
    height = page.evaluate("scrollY")
    RunFolder(run).metrics.append(update(201, np.random.default_rng(0)) | {"epoch": 13})
    RunFolder(run).write_status("done", 201)
    write_report(run)
    with page.expect_event("load"):
        page.clock.fast_forward("00:31")
    assert page.locator("#epoch dd").first.inner_text() == "13"
    assert page.locator("#recipe pre").is_visible()
    assert page.locator("#hard-files .scroll").evaluate("pane => pane.scrollTop") == 20
    assert abs(page.evaluate("scrollY") - height) < 50 < height  # the line about refreshing has gone
    assert page.locator("body").get_attribute("data-refresh") is None
    assert seen.complaints == []
    page.close()


def test_a_comparison_plays_every_run_s_videos_and_draws_a_curve_for_each(browser, tmp_path):
    names = ["slow #1", "a&amp;b {{ 7 }}"]
    runs = [make_experts_run(tmp_path / "made" / name, lr=n * 1e-4, steps=n * 100) for n, name in enumerate(names, 1)]
    write_report(runs[1])
    write_comparison(runs)
    moved = (tmp_path / "made").rename(tmp_path / "moved")
    seen = visit(browser, moved / names[0] / "comparison.html")
    page = seen.page
    assert page.locator("#runs td:first-child").all_inner_texts() == names
    differing = page.locator("#differences code").all_inner_texts()
    assert differing == ["optimizer.lr", "0.0001", "0.0002", "data.default_caption", f"{MARKUP} 100", f"{MARKUP} 200"]
    assert page.locator(".gallery th p").all_inner_texts() == list(PROMPTS)
    assert (page.locator("script").count(), page.title()) == (1, f"{', '.join(names)} · reeltune")

    videos = page.locator("video").element_handles()
    assert len(videos) == 2 + 2 * (2 + 3)  # the controls, and two prompts at each run's steps
    for video in videos:
        video.scroll_into_view_if_needed()
        page.wait_for_function("video => video.currentTime > 0", arg=video)
    for title in ("Held-out loss", "Held-out loss, high noise", "Training loss, low noise"):
        lines = chart(page, title).locator("polyline")
        assert len(set(lines.evaluate_all("lines => lines.map(line => getComputedStyle(line).stroke)"))) == 2
    page.set_viewport_size({"width": 375, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") <= 375
    page.get_by_role("link", name=names[1]).click()
    assert page.locator("h1").inner_text().startswith(names[1])
    assert seen.complaints == []
    page.close()


def test_one_sample_at_a_time_is_heard_once_and_only_when_asked(browser, tmp_path):
    seen = visit(browser, write_report(make_sound_run(tmp_path)))
    page, buttons = seen.page, seen.page.get_by_role("button", name="Listen")
    audible = "() => [...document.querySelectorAll('video')].flatMap((video, at) => video.muted ? [] : [at])"
    assert (buttons.count(), page.locator("video").count(), page.evaluate(audible)) == (3, 6, [])
    page.locator("video").evaluate_all("videos => videos.forEach(video => video.defaultPlaybackRate = 0.1)")
    page.locator("video").evaluate_all("videos => videos.forEach(video => video.playbackRate = 0.1)")
    for at, expected in ((0, [0]), (2, [2]), (2, []), (1, [1])):
        buttons.nth(at).click()
        assert page.evaluate(audible) == expected
    video = page.locator("video").nth(1).element_handle()
    page.wait_for_function("video => !video.paused && video.webkitAudioDecodedByteCount > 0", arg=video)
    assert buttons.evaluate_all("buttons => buttons.map(one => one.ariaPressed)") == ["false", "true", "false"]
    video.evaluate("video => video.playbackRate = 4")
    page.wait_for_function("() => !document.querySelector('[aria-pressed=true]')")
    assert (page.evaluate(audible), seen.complaints) == ([], [])
    page.close()
