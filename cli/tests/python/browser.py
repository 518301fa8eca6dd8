"""Headless Chromium, through the few WebDriver commands that the tests need."""

import base64
import json
import os
import re
import shutil
import subprocess
import urllib.request
from pathlib import Path
from typing import Any

CHROMIUM = shutil.which("chromium") or shutil.which("google-chrome")
DRIVER = shutil.which("chromedriver")

FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-first-run",
    "--hide-scrollbars",
    "--host-resolver-rules=MAP * ~NOTFOUND",
    # Chromium does not start as root without it.
    *(["--no-sandbox"] if os.geteuid() == 0 else []),
]


class Browser:
    def __init__(self) -> None:
        assert CHROMIUM and DRIVER, "chromium and chromedriver must be on the PATH"
        self._driver = subprocess.Popen([DRIVER, "--port=0"], stdout=subprocess.PIPE, text=True)
        try:
            assert self._driver.stdout
            lines = self._driver.stdout
            ports = (re.search(r"successfully on port (\d+)", line) for line in lines)
            self._url = f"http://127.0.0.1:{next(filter(None, ports))[1]}/session"
            wanted = {
                "goog:chromeOptions": {"binary": CHROMIUM, "args": FLAGS},
                "goog:loggingPrefs": {"browser": "ALL"},
            }
            self._url += "/" + self._send("", capabilities={"alwaysMatch": wanted})["sessionId"]
        except BaseException:
            self._driver.kill()
            raise

    def close(self) -> None:
        with self._driver:
            try:
                self._send("", "DELETE")
            finally:
                self._driver.terminate()

    def open(self, page: Path, width: int = 1120, height: int = 900) -> None:
        size = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
        self._send("/goog/cdp/execute", cmd="Emulation.setDeviceMetricsOverride", params=size)
        self._send("/url", url=page.resolve().as_uri())

    def evaluate(self, expression: str) -> Any:
        return self._send("/execute/sync", script=f"return {expression}", args=[])

    def each(self, selector: str, expression: str = "it.textContent") -> Any:
        """Evaluates the expression for each match, as `it`."""
        matches = f"[...document.querySelectorAll({json.dumps(selector)})]"
        return self.evaluate(f"{matches}.map(it => {expression})")

    def click(self, selector: str) -> None:
        (element,) = self._send("/element", using="css selector", value=selector).values()
        self._send(f"/element/{element}/click")

    def complaints(self) -> list[str]:
        """What the console has said since the last call, such as a bad path or a blocked load."""
        return [entry["message"] for entry in self._send("/se/log", type="browser")]

    def screenshot(self) -> bytes:
        return base64.b64decode(self._send("/screenshot", "GET"))

    def _send(self, path: str, method: str = "POST", **body: Any) -> Any:
        data = json.dumps(body).encode() if method == "POST" else None
        request = urllib.request.Request(self._url + path, data, method=method)
        no_proxy = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with no_proxy.open(request, timeout=120) as response:
            return json.load(response)["value"]
