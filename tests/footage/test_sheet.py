"""The contact sheet as a person meets it: opened from disk, in Chromium, with no network."""

import json
import os
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright

from finetune.cli import main
from finetune.footage.sheet.page import Card, Sheet
from tests.support.footage import boxed, scene, write_edit
from tests.support.media import write_clip, write_still

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
pytestmark = [pytest.mark.slow, pytest.mark.skipif(CHROMIUM is None, reason="needs `chromium` on PATH")]

MARKUP = '</script><img src=x onerror="document.title=1"> <b>&amp;</b> <!-- {{ 7 * 7 }}'
PLAYING = "() => [...document.querySelectorAll('video')].filter(video => !video.paused && video.currentTime).length"


@pytest.fixture(scope="module")
def browser():
    as_root = hasattr(os, "geteuid") and os.geteuid() == 0
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, chromium_sandbox=not as_root)


@pytest.fixture
def opened(browser, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    seen = SimpleNamespace(page=browser.new_page(offline=True), requests=[], complaints=[])
    seen.page.on("request", lambda request: seen.requests.append(request.url))
    seen.page.on("console", lambda message: seen.complaints.append(message.text))
    seen.page.on("pageerror", lambda error: seen.complaints.append(error.message))

    def open_sheet(folder):
        # Moved after it is written, to a name that a URL must escape.
        seen.page.goto((Path(folder).rename("my sheet #2").absolute() / "index.html").as_uri())
        return seen.page

    yield open_sheet
    seen.page.close()
    assert not seen.complaints and all(url.startswith("file:") for url in seen.requests)


def wait_until_playing(page, count):
    for _ in range(600):
        if page.evaluate(PLAYING) >= count:
            return
        page.wait_for_timeout(50)
    pytest.fail(f"{page.evaluate(PLAYING)} of {count} clips play")


def test_every_shot_plays_beside_its_caption_which_stays_text(opened):
    write_edit("raw/edit.mp4", boxed(np.concatenate([scene(0), scene(1, 5), scene(2)]), rows=8))
    write_still("raw/photo.png", caption=MARKUP)
    Path("raw/empty.mp4").touch()
    assert main(["prepare", "raw", "--output", "out", "--no-captions"]) == 0
    page = opened("out")
    wait_until_playing(page, 3)
    shown = page.eval_on_selector_all("video", "all => all.map(v => [v.videoWidth, v.videoHeight, v.duration])")
    assert np.array(shown) == pytest.approx(np.array([[64, 48, 1.5], [64, 48, 0.3], [64, 48, 1.5]]), abs=0.05)
    assert page.locator(".caption").all_text_contents() == [MARKUP] and page.title() == "Footage in out"
    assert page.eval_on_selector_all("img", "all => all.map(img => img.naturalWidth)") == [32]
    page.get_by_label("Show").select_option(label="Left out (2)")
    assert page.locator(".warning").all_inner_texts() == ["short", "it is empty"]


def test_a_plans_sheet_shows_buckets_masks_inputs_and_warnings(opened, tiny_model):
    write_edit("clips/a.mp4", scene(0, 8), scene(1, 8)).with_suffix(".txt").write_text("two scenes")
    write_clip("clips/a.control.mp4", 16, 48, 64)
    Image.fromarray(boxed(np.full((1, 16, 64, 3), 255, np.uint8), rows=16)[0]).save("clips/a.mask.png")
    data = {"sources": ["clips"], "buckets": [{"frames": 13, "height": 48, "width": 64}]}
    data["inputs"] = {"control": "aligned"}
    Path("r.yaml").write_text(json.dumps({"output_dir": "run", "model": {"path": str(tiny_model())}, "data": data}))
    assert main(["plan", "--recipe", "r.yaml", "--no-memory", "--preview", "previews"]) == 0
    page = opened("previews")
    wait_until_playing(page, 3)
    assert page.locator("figcaption").all_inner_texts() == ["mask", "control"]
    for words in ("64x48, 13 frames", "two scenes", "a cut or a fade inside a window"):
        expect(page.locator("article")).to_contain_text(words)


def test_ten_thousand_samples_can_be_paged_and_searched_and_only_those_in_view_load(opened):
    sheet = Sheet(Path("big"))
    sheet.add("0" * 32, scene(0), 16)
    views = sheet.views({"": "0" * 32})
    cards = [
        Card(f"{n}.mp4", [f"a fox, take {n}."], views, warnings=["upscaled"] * (n % 1000 == 7)) for n in range(10_000)
    ]
    sheet.write("Many", [], cards)
    page = opened("big")
    wait_until_playing(page, 1)
    assert page.locator("article").count() == 48 and page.locator("video[src]").count() <= 12
    page.get_by_role("button", name="Next").click()
    assert page.locator("h2").first.inner_text() == "48.mp4"
    page.get_by_label("Page").fill("999")
    page.get_by_label("Page").press("Enter")
    assert page.locator("h2").last.inner_text() == "9999.mp4"
    page.get_by_label("Show").select_option(label="With warnings (10)")
    page.get_by_label("Search").fill("FOX 9007")
    assert page.locator("h2").all_inner_texts() == ["9007.mp4"]
    wait_until_playing(page, 1)
