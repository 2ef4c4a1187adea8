"""Drives the review page in headless Chromium. `--basetemp` keeps the screenshots."""

import json
import os
import shutil

import numpy as np
import pytest
from selenium import webdriver
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.common.by import By
from selenium.webdriver.support.ui import WebDriverWait

import cefl_jax
from cefl_jax import Crops, Record
from cefl_jax.data.records import CropLocation
from cefl_jax.data.result_directory import ResultDirectory, Track
from cefl_jax.results.writer import write_results
from cefl_jax.video import synthetic
from reid_core.workdir import Workdir

pytestmark = pytest.mark.long

TIMEOUT_SECONDS = 60
CHROMIUM_FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync --window-size=1280,900"
)


class Page:
    def __init__(self, driver, screenshot_directory):
        self.driver = driver
        self.screenshot_directory = screenshot_directory

    def wait_until(self, expression):
        WebDriverWait(self.driver, TIMEOUT_SECONDS).until(
            lambda driver: driver.execute_script(f"return {expression}")
        )

    def wait_for_text(self, text):
        has_text = f"document.body.innerText.includes({json.dumps(text)})"
        self.wait_until(f"document.body.ariaBusy == 'false' && {has_text}")

    def find_element(self, selector):
        return self.driver.find_element(By.CSS_SELECTOR, selector)

    def click_text(self, text):
        path = f"//*[self::a or self::button][starts-with(., '{text}')]"
        self.driver.find_element(By.XPATH, path).click()

    def press_key(self, key):
        ActionChains(self.driver).send_keys(key).perform()

    def save_screenshot(self, name):
        self.wait_until("[...document.images].slice(0, 12).every(image => image.naturalWidth)")
        self.driver.save_screenshot(self.screenshot_directory / f"{name}.png")


@pytest.fixture
def page(tmp_path):
    browser_path = shutil.which("chromium")
    driver_path = shutil.which("chromedriver")
    if not (browser_path and driver_path):
        pytest.skip("chromium and chromedriver must be on PATH.")
    options = webdriver.ChromeOptions()
    options.binary_location = browser_path
    options.set_capability("goog:loggingPrefs", {"browser": "SEVERE"})
    for flag in CHROMIUM_FLAGS.split():
        options.add_argument(flag)
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        options.add_argument("--no-sandbox")
    with webdriver.Chrome(options, webdriver.ChromeService(driver_path)) as driver:
        yield Page(driver, tmp_path)
        assert driver.get_log("browser") == []


def test_every_correction_in_the_browser(page, model_directory, write_links, tmp_path):
    synthetic.write(tmp_path / "footage")
    videos = [tmp_path / f"footage/{camera}.mp4" for camera in ("gate", "hall")]
    detections = [path.with_suffix(".txt") for path in videos]
    cefl_jax.track(videos, tmp_path / "monday", model_directory, detections=detections)
    result = ResultDirectory(tmp_path / "monday")
    (result.path / "people.csv").write_text(
        "person,camera,track\n"
        + "".join(f"{i},{x.camera},{x.track}\n" for i, x in enumerate(result.read_tracks(), 1))
    )
    tracks = result.read_tracks()
    result.write_uncorrected_tracks(tracks)  # Whatever the random model linked is now unlinked.
    other = next(index for index, track in enumerate(tracks) if track.camera != tracks[0].camera)
    write_links(result, {(0, other): 0.45})
    name = "<img src=x> José"
    with cefl_jax.review(result.path) as server:
        page.driver.get(server.url)
        page.wait_for_text("Is this one person?")
        page.save_screenshot("link")
        page.press_key("y")
        page.wait_for_text("No links to review")
        assert result.read_tracks()[other].person == tracks[0].person
        page.press_key("u")
        page.wait_for_text("1 link left")
        assert result.read_tracks() == tracks
        page.press_key("y")
        page.wait_for_text("No links to review")

        page.click_text("People")
        page.wait_for_text("Person 1")
        page.save_screenshot("people")
        page.click_text("Person 1")
        page.wait_for_text("Applies to all tracks")
        page.find_element("[name=person]").send_keys(name + Keys.ENTER)
        page.wait_for_text(f"saved as {name}")
        assert page.find_element("h1").text == result.read_tracks()[0].person == name
        page.save_screenshot("person")

        page.click_text("Play")
        page.wait_until(
            "(slider => slider.value == slider.max)(document.querySelector('dialog input'))"
        )
        page.click_text("Close")
        page.find_element(".crops button:nth-child(3)").click()
        page.wait_for_text(", frame ")
        assert "--footage" not in page.find_element("dialog").text
        page.save_screenshot("scene")
        page.click_text("Cut here")
        page.wait_for_text("on, it is track")
        assert len(result.read_tracks()) == len(tracks) + 1
        for button, message in ("Split off", "saved as Person"), ("Not a person", "Not people"):
            page.find_element("[type=checkbox]").click()
            page.click_text(button)
            page.wait_for_text(message)
        assert [track.person for track in result.read_tracks()].count("-1") == 1

        page.click_text("Zones")
        page.wait_until("document.querySelector('canvas.editable')?.width == 1280")
        canvas = page.find_element("canvas.editable")
        for offset in (0, 0), (200, 0), (200, 120):
            ActionChains(page.driver).move_to_element_with_offset(canvas, *offset).click().perform()
        page.find_element("[name=shape]").send_keys("till" + Keys.ENTER)
        page.wait_for_text("Delete till")
        page.wait_until("document.querySelector('canvas.editable').width == 1280")
        page.save_screenshot("zones")
    points = json.loads((result.path / "zones.json").read_text())["cameras"]["gate"]["zones"][
        "till"
    ]
    centre = synthetic.FRAME_WIDTH / 2, synthetic.FRAME_HEIGHT / 2
    np.testing.assert_allclose(points[0], centre, atol=2)


def test_page_stays_small_with_10000_tracks(page, market, write_links, tmp_path, monkeypatch):
    monkeypatch.setattr("cefl_jax.results.writer.write_report", lambda *_: None)
    paths = sorted((market / "query").iterdir())
    tracks = [Track(f"c{x % 10}", str(x), x, x + 30, x / 10, x / 10 + 3) for x in range(10_000)]
    records = [
        Record(str(paths[index % len(paths)]), x.camera, "", x.track, CropLocation(x.first_frame))
        for index, x in enumerate(tracks)
    ]
    workdir = Workdir(tmp_path / "week", {"task": "people"})
    with workdir.acquire_lock():
        write_results(workdir, Crops.of(records), tracks, np.arange(len(tracks)) // 2)
    write_links(ResultDirectory(workdir.path), {(x, x + 500): 0.3 for x in range(0, 9000, 2)})
    with cefl_jax.review(workdir.path) as server:
        page.driver.get(server.url)
        page.wait_for_text("4,500 links left")
        page.press_key("n")
        page.wait_for_text("4,499 links left")
        page.click_text("People")
        page.wait_for_text("5,000 people")
        assert page.driver.execute_script("return document.images.length") == 60
        page.save_screenshot("many-people")
