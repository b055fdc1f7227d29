"""Drives a headless Chromium through the DevTools protocol, over a pair of pipes."""

import base64
import json
import os
import select
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any

from cluster import PATIENCE_S, Json, wait_for

CHROMIUM = shutil.which("chromium") or shutil.which("google-chrome")
FLAGS = [
    "--headless",
    "--remote-debugging-pipe",
    "--no-sandbox",  # It cannot start as root or in most containers, and the only page is our own.
    "--disable-gpu",
    "--disable-dev-shm-usage",
    "--disable-background-networking",
    "--disable-component-update",
    "--hide-scrollbars",
    "--no-first-run",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


class Browser:
    def __init__(self, process: subprocess.Popen) -> None:
        self.process = process
        self.ids = count()
        self.unread = b""
        self.events: list[Json] = []

    def receive(self) -> Json:
        while b"\0" not in self.unread:
            assert select.select([self.process.stdout], [], [], PATIENCE_S)[0], "the browser is silent"
            data = os.read(self.process.stdout.fileno(), 1 << 20)
            assert data, "the browser has exited"
            self.unread += data
        message, self.unread = self.unread.split(b"\0", 1)
        return json.loads(message)

    def call(self, method: str, session: str | None = None, **params: Any) -> Json:
        request = {"id": next(self.ids), "method": method, "params": params, "sessionId": session or ""}
        self.process.stdin.write(json.dumps(request).encode() + b"\0")
        self.process.stdin.flush()
        while (message := self.receive()).get("id") != request["id"]:
            self.events.append(message)
        assert "error" not in message, message
        return message["result"]

    @contextmanager
    def open(self, url: str) -> Iterator["Tab"]:
        """Afterwards, no script may have thrown and nothing may have broken the content security policy."""
        target = self.call("Target.createTarget", url="about:blank")["targetId"]
        tab = Tab(self, self.call("Target.attachToTarget", targetId=target, flatten=True)["sessionId"])
        self.events.clear()
        for domain in ("Runtime", "Log", "Network"):
            tab.call(f"{domain}.enable")
        tab.resize(1440, 900)
        tab.call("Page.navigate", url=url)
        yield tab
        self.call("Target.closeTarget", targetId=target)
        assert not tab.events("Runtime.exceptionThrown")
        assert not [e for e in tab.events("Log.entryAdded") if e["entry"]["source"] == "security"]


class Tab:
    def __init__(self, browser: Browser, session: str) -> None:
        self.browser, self.session = browser, session

    def call(self, method: str, **params: Any) -> Json:
        return self.browser.call(method, self.session, **params)

    def events(self, method: str) -> list[Json]:
        return [event["params"] for event in self.browser.events if event.get("method") == method]

    def run(self, script: str) -> Any:
        result = self.call("Runtime.evaluate", expression=script, returnByValue=True, awaitPromise=True)
        assert "exceptionDetails" not in result, result
        return result["result"].get("value")

    def each(self, selector: str, value: str) -> list[Any]:
        """`value` of each match `e` that is on display."""
        matches = f"[...document.querySelectorAll({json.dumps(selector)})]"
        return self.run(f"{matches}.filter((e) => e.checkVisibility()).map((e) => {value})")

    def texts(self, selector: str) -> list[str]:
        return self.each(selector, "e.innerText")

    def wait_for(self, selector: str, part: str = "") -> str:
        return wait_for(lambda: next((t for t in self.texts(selector) if part in t), None), f"{part!r} in {selector}")

    def click(self, selector: str) -> None:
        assert self.each(selector, "e.click()")

    def enter(self, selector: str, text: str) -> None:
        """Types into a field, and presses Enter."""
        assert self.each(selector, "e.focus()")
        self.call("Input.insertText", text=text)
        self.call("Input.dispatchKeyEvent", type="keyDown", key="Enter", text="\r", windowsVirtualKeyCode=13)

    def resize(self, width: int, height: int) -> None:
        self.call("Emulation.setDeviceMetricsOverride", width=width, height=height, deviceScaleFactor=1, mobile=False)

    def prefer(self, scheme: str) -> None:
        self.call("Emulation.setEmulatedMedia", features=[{"name": "prefers-color-scheme", "value": scheme}])

    def photograph(self, path: Path) -> None:
        path.write_bytes(base64.b64decode(self.call("Page.captureScreenshot", captureBeyondViewport=True)["data"]))


@contextmanager
def launch_browser() -> Iterator[Browser]:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile:
        # Chromium reads descriptor 3 and writes 4.
        command = ["sh", "-c", 'exec "$@" 3<&0 4>&1 </dev/null >/dev/null 2>&1', "sh", CHROMIUM, *FLAGS]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen([*command, f"--user-data-dir={profile}"], start_new_session=True, **pipes) as process:
            try:
                yield Browser(process)
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
