"""The live page, in a real browser. BATON_SCREENSHOTS names a folder for pictures of it."""

import os
import re
import signal
from collections.abc import Iterator
from pathlib import Path

import pytest
from browser import CHROMIUM, Browser, launch_browser
from cluster import COMPLETIONS, DATA, Cluster, start, wait_for

MARKUP = "<img/src=x><b>bold</b>"
# The chat box samples as the model likes, and a test needs one answer.
GREEDY_FETCH = """((real) => (path, how) =>
    real(path, { ...how, body: how.body?.replace("{", '{"temperature":0,') }))(fetch)"""


@pytest.fixture(scope="module")
def browser() -> Iterator[Browser]:
    if not CHROMIUM:
        pytest.skip("there is no browser (Debian's package is chromium)")
    with launch_browser() as launched:
        yield launched


def test_the_page_comes_with_a_strict_policy_and_only_its_own_files(tiny: Cluster) -> None:
    with tiny.open("/") as reply:
        assert (reply.status, reply.getheader("Content-Type")) == (200, "text/html; charset=utf-8")
        policy = reply.getheader("Content-Security-Policy")
    assert policy.startswith("default-src 'none'") and "unsafe" not in policy
    assert tiny.call("/page/main.js")[0] == 200
    for path in ("/page/", "/page/absent.js", "/page/../page/main.js", "/main.js"):
        assert tiny.call(path)[0] == 404
    assert tiny.call("/", b"{}")[0] == 404


def test_it_shows_workers_flow_plots_and_requests(browser: Browser, tiny: Cluster) -> None:
    assert tiny.call(COMPLETIONS, {"prompt": [7] * 200, "max_tokens": 9}, **{"x-request-id": "seen-1"})[0] == 200
    with browser.open(tiny.url) as tab:
        row = tab.wait_for("#requests tbody tr", "seen-1").split("\t")
        assert "200" in row and tab.texts("#state") == ["Serving"]
        for worker in tiny.workers():
            card = tab.wait_for(f"#{worker['role']} .worker", worker["id"])
            assert worker["transport"] in card and worker["host"] in card
        assert re.search(r"p95 \d.*p99 \d", tab.wait_for("#tiles .card", "First token"))
        assert len(tab.texts("#edges path")) == 1
        wait_for(lambda: all(tab.each("#plots path", "e.getAttribute('d')")), "a point on every line")
        tab.click("[value=running]")
        tab.wait_for("#no-requests", "No request is running")
        tab.click("[value=slowest]")
        tab.wait_for("#requests tbody tr", "seen-1")
        assert all(e["request"]["url"].startswith(tiny.url) for e in tab.events("Network.requestWillBeSent"))


def test_it_fits_narrow_screens_and_follows_the_colour_scheme(browser: Browser, tiny: Cluster) -> None:
    with browser.open(tiny.url) as tab:
        tab.wait_for(".worker")
        backgrounds = set()
        for scheme, width in (("light", 1440), ("dark", 800), ("light", 340)):
            tab.prefer(scheme)
            tab.resize(width, 800)
            assert tab.run("document.documentElement.scrollWidth") <= width
            assert tab.run("document.getElementById('transcript').offsetHeight") >= 280
            backgrounds.add(tab.run("getComputedStyle(document.body).backgroundColor"))
            if folder := os.environ.get("BATON_SCREENSHOTS"):
                tab.photograph(Path(folder) / f"{scheme}-{width}.png")
        assert len(backgrounds) == 2


def test_the_chat_streams_the_models_words_as_text(browser: Browser, tiny: Cluster) -> None:
    question = "Repeat: hello <b>there</b>"
    with browser.open(tiny.url) as tab:
        tab.wait_for(".worker")
        tab.run(f"window.fetch = {GREEDY_FETCH}")
        tab.enter("#message", question)
        tab.wait_for(".assistant .note", "first after")
        assert tab.texts(".turn.user") == [question]
        assert tab.texts(".assistant .content") == ["hello <b>there</b>"]
        assert not tab.texts("#transcript b")

        tab.enter("#message", "word " * 40000)
        tab.wait_for(".note.bad", "tokens")
        tab.click("#clear")
        assert not tab.texts(".turn")


def test_an_attached_image_is_shown_and_goes_with_the_message(browser: Browser, tiny: Cluster) -> None:
    with browser.open(tiny.url) as tab:
        tab.wait_for(".worker")
        picker = tab.call("Runtime.evaluate", expression="document.getElementById('picker')")["result"]["objectId"]
        tab.call("DOM.setFileInputFiles", objectId=picker, files=[str(DATA / "images/rgb.png")])
        wait_for(lambda: tab.each("#attached img", "e.naturalWidth") == [53], "the thumbnail")
        tab.enter("#message", "What is this?")
        tab.wait_for(".note.bad", "messages[0].content[0], an image, is refused: this model takes only text")
        assert len(tab.texts(".turn.user img")) == 1 and not tab.texts("#attached img")


def test_it_asks_for_the_key_and_says_when_the_router_is_away(browser: Browser) -> None:
    with (
        start(f"--prefill 0 --api-key sesame --served-model-name {MARKUP}") as cluster,
        browser.open(cluster.url) as tab,
    ):
        tab.wait_for("#unlock", "needs a key")
        assert not tab.texts("main")
        tab.enter("#key", "wrong")
        tab.wait_for("#unlock", "did not accept")
        tab.enter("#key", "sesame")
        assert tab.wait_for("#model", "bold") == MARKUP
        tab.enter("#message", "Repeat: hello")
        tab.wait_for(".assistant .note", "first after")

        tab.call("Network.setBlockedURLs", urls=["*"])
        tab.wait_for("#away", "does not answer")
        tab.call("Network.setBlockedURLs", urls=[])
        tab.wait_for("#state", "Serving")
        assert not tab.texts("#away")

        cluster.process.send_signal(signal.SIGTERM)
        cluster.process.wait()
        tab.wait_for("#away", "What you see is from")
        assert not any("sesame" in e["request"]["url"] for e in tab.events("Network.requestWillBeSent"))
