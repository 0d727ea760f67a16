"""The pages of an audit and of a sweep, in a real browser."""

import os
import shutil

import pytest
import torch
from selenium import webdriver
from selenium.webdriver.common.keys import Keys

from congater_audio import audit, fit, sweep
from tests.evaluation.toys import Toy, clips, loader, toy

BROWSER = shutil.which("chromium") or shutil.which("chromium-browser")
DRIVER = shutil.which("chromedriver")
DOMAIN = "<i>mic</i>"
VALUES = ["</script><b>bold", '"><u>&amp;$x$']
pytestmark = [
    pytest.mark.skipif(not (BROWSER and DRIVER), reason="needs Chromium and its driver"),
    pytest.mark.filterwarnings("ignore::congater_audio.SweepWarning"),
]


@pytest.fixture(scope="module")
def browser():
    options = webdriver.ChromeOptions()
    options.binary_location = BROWSER
    flags = "headless disable-gpu disable-dev-shm-usage disable-background-networking disable-component-update"
    flags += " disable-quic disable-sync no-first-run force-prefers-reduced-motion"
    for flag in flags.split() + ["no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0):
        options.add_argument(f"--{flag}")
    with webdriver.Chrome(options, webdriver.ChromeService(DRIVER)) as driver:
        yield driver


def batches(seed=0):
    return loader(clips(128, seed, **{DOMAIN: 2}))


def opened(browser, path):
    """Checks what both pages promise, and returns the text."""
    browser.get(path.as_uri())
    assert browser.get_log("browser") == []
    assert browser.execute_script("return performance.getEntriesByType('resource').length") == 0
    assert browser.find_element("tag name", "img").get_property("naturalWidth") > 0
    assert browser.find_elements("css selector", "i, b, u") == []
    text = browser.find_element("tag name", "body").text
    assert all(name in text for name in (DOMAIN, *VALUES))
    return text


def gap_between_colours(browser):
    """In widths of the map, as drawn."""
    dots = browser.execute_script(
        """const width = document.querySelector('svg').clientWidth;
        return [...document.querySelectorAll('circle')].map(
            dot => [dot.getAttribute('fill'), dot.getBoundingClientRect().x / width])"""
    )
    assert len(dots) == 128
    left, right = (torch.tensor([x for fill, x in dots if fill == colour]).mean() for colour in dict(dots))
    return abs(left - right)


def test_the_audits_page_shows_advice_and_a_map(browser, tmp_path):
    result = audit(Toy().eval(), batches(), [DOMAIN], names={DOMAIN: VALUES})
    assert result.advice[0] in opened(browser, result.save(tmp_path / "audit.html"))
    assert gap_between_colours(browser) > 0.4
    browser.find_element("tag name", "input").send_keys(Keys.HOME)
    assert browser.find_element("tag name", "output").text.startswith("block 1: leakage")


def test_the_sweeps_slider_merges_the_clusters(browser, tmp_path):
    model = toy([DOMAIN])
    fit(model, batches(), objective="linear", open_channels=2)
    sweep(model, batches(1), omegas=[0.5, 1], probe="linear", names={DOMAIN: VALUES}).save(tmp_path)
    opened(browser, tmp_path / "sweep.html")
    assert gap_between_colours(browser) > 0.4
    browser.find_element("tag name", "input").send_keys(Keys.END)
    assert gap_between_colours(browser) < 0.1
    assert browser.find_element("tag name", "output").text.startswith("ω = 1, leakage")
