"""Makes docs/reference/report.png: the top of the report on FILE, or on a trace of the repository.

Usage: python3 cli/tests/python/picture.py [FILE]. It needs chromium, chromedriver and pngquant.
"""

import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path

from browser import Browser
from command import PROGRAM, ROOT

WIDTH = 1000
LAST_ROW = "document.querySelector('#block-4, #blocks tr:last-child:not(:has(th))')"

trace = sys.argv[1] if sys.argv[1:] else ROOT / "traces/streams_serving.csv.gz"
with tempfile.TemporaryDirectory() as folder, closing(Browser()) as browser:
    page = Path(folder, "report.html")
    subprocess.run([PROGRAM, "report", trace, "-o", page], check=True)
    browser.open(page, WIDTH)
    browser.open(page, WIDTH, round(browser.evaluate(f"{LAST_ROW}.getBoundingClientRect().bottom")))
    shrink = ["pngquant", "--strip", "--nofs", "128", "-"]
    small = subprocess.run(shrink, input=browser.screenshot(), stdout=subprocess.PIPE, check=True)
(ROOT / "docs/reference/report.png").write_bytes(small.stdout)
