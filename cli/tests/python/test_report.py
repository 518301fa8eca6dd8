"""`pageloom report`, in a real browser."""

import itertools
import json
import pickle
import tempfile
import unittest
from pathlib import Path

from browser import CHROMIUM, DRIVER, Browser
from command import ROOT, pageloom
from snapshots import MIB, Job, training

TRACE = ROOT / "traces/resnet_fixed.csv.gz"
BOTTOM = "it.getBBox().y + it.getBBox().height"
ALLOCATORS = "pytorch_default", "pytorch_expandable", "pageloom"
IS_SHOWN = "it.checkVisibility()"


@unittest.skipUnless(CHROMIUM and DRIVER, "chromium and chromedriver are not both on the PATH")
class Report(unittest.TestCase):
    browser: Browser

    @classmethod
    def setUpClass(cls) -> None:
        cls.browser = Browser()
        cls.addClassCleanup(cls.browser.close)

    def setUp(self) -> None:
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.folder = Path(folder.name)

    def tearDown(self) -> None:
        self.assertEqual(self.browser.complaints(), [])

    def show(
        self, source: Path | Job, name: str = "job.pickle", width: int = 1120, flags: str = ""
    ) -> None:
        if isinstance(source, Job):
            data, source = pickle.dumps(source.snapshot()), self.folder / name
            source.write_bytes(data)
        page = self.folder / "report.html"
        status, _, notes = pageloom("report", source, "-o", page, *flags.split())
        self.assertEqual(status, 0, notes)
        self.browser.open(page, width)
        self.assertLessEqual(self.browser.evaluate("document.documentElement.scrollWidth"), width)

    def figures(self) -> dict[str, int]:
        """Those of the job, and under each allocator's key what it holds."""
        value = "[it.id, +it.querySelector('data').value]"
        return dict(self.browser.each("dl > div, #needs tbody tr", value))

    def test_the_figures_are_those_of_a_replay(self) -> None:
        self.show(TRACE)
        figures, replay = self.figures(), json.loads(pageloom("replay", TRACE, "--json")[1])
        self.assertEqual(figures["live"], replay["peak_live_bytes"])
        self.assertEqual(figures["pageloom"], replay["peak_held_bytes"])
        report = json.loads(pageloom("report", TRACE, "--json")[1])
        self.assertEqual(
            self.browser.each("#needs .cap data", "+it.value"),
            [report[key]["smallest_cap_bytes"] for key in ALLOCATORS],
        )
        self.assertEqual(
            self.browser.each("#needs td:first-child .remark"), ["a model", "a model", "replayed"]
        )

    def test_each_curve_is_as_high_as_its_figure(self) -> None:
        job = training(1 << 40, [256, 1024, 512], layers=4)
        self.show(job)
        figures = self.figures()
        self.assertEqual(figures["live"], job.peak_live_bytes)
        self.assertEqual(figures["job-held"], job.peak_held_bytes)
        for axis in "by-event", "by-time":
            self.browser.click(f"#{axis}")
            self.assertEqual(sum(self.browser.each(".chart", IS_SHOWN)), 1)
            (floor,) = self.browser.each(f".{axis} .live-most", BOTTOM)
            heights = {
                curve: floor - self.browser.each(f".{axis} path.{curve}", "it.getBBox().y")[0]
                for curve in ("live-most", "job-held", *ALLOCATORS)
            }
            live = heights.pop("live-most")
            for curve, height in heights.items():
                self.assertAlmostEqual(height / live, figures[curve] / figures["live"], 2)

    def test_each_verdict_agrees_with_its_table_on_a_desk_and_a_phone(self) -> None:
        # Under PyTorch each stream's block of 2 MiB pins 20.
        job = Job()
        for stream in range(8):
            job.allocate(2 * MIB, stream=stream)
            job.free(job.allocate(200 * MIB, stream=stream))
        for width, (memory, headline, fits) in itertools.product(
            (1120, 390),
            [
                ("4GiB", "The job fits as it is", "yes yes yes"),
                ("230MiB", "Only Pageloom fits.", "no no yes"),
                ("190MiB", "Nothing fits: the job needs 26 MiB more.", "no no no"),
            ],
        ):
            self.show(job, width=width, flags=f"--memory {memory}")
            self.assertIn(headline, self.browser.each("#verdict strong")[0])
            self.assertEqual(self.browser.each("#needs td.fits"), fits.split())
            self.assertEqual(len(self.browser.each("#spill")), "yes" not in fits)

    def test_a_file_with_no_history_gets_no_ratio_and_the_lines_that_record_one(self) -> None:
        job = training(1 << 40, [1024], layers=4)
        job.history = []
        for width in 1120, 390:
            self.show(job, width=width)
            self.assertEqual(set(self.figures()), {"live", "job-held"})
            self.assertNotIn("\N{MULTIPLICATION SIGN}", self.browser.each("body")[0])
            self.assertIn("_record_memory_history()", self.browser.each("#verdict pre")[0])

    def test_the_largest_blocks_open_to_their_stacks(self) -> None:
        job = Job()
        job.free(job.allocate(50 * MIB, "gone.py:1:before"))
        stack = "??:0:at::empty", "site-packages/torch/a.py:2:inner", "mine.py:3:outer"
        for size in 10, 40, 10, 10:
            job.allocate(size * MIB, *stack)
        self.show(job)
        rows = "[...it.cells].slice(0, 4).map(cell => cell.textContent)"
        self.assertEqual(
            self.browser.each("#blocks tbody tr", rows),
            [["1", "40 MiB", "", "57.1%"], ["2", "10 MiB", "2 more", "42.9%"]],
        )
        self.assertEqual(
            self.browser.each("#sites td"), ["70 MiB", "100.0%", "", "4", "outer mine.py:3"]
        )
        self.assertEqual(self.browser.each("#block-1 li", IS_SHOWN), [False] * 3)
        self.browser.click("#block-1 summary")
        self.assertEqual(
            self.browser.each("#block-1 li", "it.innerText"),
            ["at::empty", "inner site-packages/torch/a.py:2", "outer mine.py:3"],
        )

    def test_the_map_shows_each_stream_s_blocks_in_proportion(self) -> None:
        job = Job()
        job.allocate(96 * MIB)
        job.allocate(32 * MIB, stream=9)
        job.allocate(MIB // 2, stream=9)
        self.show(job)
        self.assertEqual(
            self.browser.each(".label", "it.firstChild.data"), ["Stream 0", "Stream 1"]
        )
        squares = dict(
            self.browser.each(
                "#map a", "[it.lastChild.textContent, it.children[1].getTotalLength()]"
            )
        )
        self.assertAlmostEqual(squares["1"] / squares["2"], 3, 1)
        self.assertGreater(self.browser.each("#map .idle", "it.getTotalLength()")[1], 0)
        self.browser.click("#map a[href='#block-2'] text")
        self.assertEqual(self.browser.each(":target", "it.cells[1].textContent"), ["32 MiB"])

    def test_it_says_whether_the_failed_request_would_have_fitted(self) -> None:
        for size, verdict in (500, "True is enough"), (900, "MiB more"), (1 << 30, "Nothing fits"):
            # A small block pins each large segment.
            job = Job(1024 * MIB)
            for _ in range(4):
                job.free(job.allocate(200 * MIB))
                job.allocate(40 * MIB)
                job.allocate(160 * MIB)
            for segment in job.segments:
                job.free(segment["blocks"][1]["address"])
            with self.assertRaises(MemoryError):
                job.allocate(size * MIB)
            self.show(job)
            self.assertIn(verdict, self.browser.each("#verdict strong")[0])
            self.assertIn("with 160 MiB live", self.browser.each("#verdict")[0])
            self.assertEqual(self.browser.each(".by-event text.failure"), ["out of memory"])

    def test_a_leak_comes_first_with_its_line(self) -> None:
        job = Job()
        job.allocate(100 * MIB, "model.py:3:load")
        for _ in range(50):
            scratch = job.allocate(64 * MIB, "train.py:10:step")
            job.allocate(2 * MIB, "/site-packages/loss.py:1:mean", "a.py:12:<b>", "a.py:30:main")
            job.free(scratch)
        self.show(job, width=390, flags="--memory 200MiB")
        self.assertEqual(self.browser.each("header + div", "it.id"), ["leak"])
        line = "is a.py:12 in <b>, called from a.py:30 in main, with 72 MiB"
        self.assertIn(line, self.browser.each("#leak")[0])
        self.assertEqual(self.browser.each("#spill"), [])

    def test_a_snapshot_made_under_pageloom_tells_what_was_held_at_its_end(self) -> None:
        job = training(1 << 40, [256], layers=2)
        job.history = [entry for entry in job.history if "segment" not in entry["action"]]
        for segment in job.segments:
            segment["is_expandable"] = True
        self.show(job)
        self.assertEqual(self.figures()["job-held"], job.held_bytes)
        self.assertEqual(self.browser.each("#job-held .remark"), ["at its end"])
        self.assertEqual(self.browser.each(".by-event .job-held", "it.tagName"), ["circle"])

    def test_names_from_the_file_stay_text(self) -> None:
        markup = """</title></style></code>"'><img src=x onerror=document.title=1><script>&amp;"""
        job = Job()
        job.allocate(MIB, f"{markup}.py:1:{markup}\u202e\0")
        name = "<img src=x onerror=document.title=1>.pickle"
        self.show(job, name)
        self.assertEqual(self.browser.each("summary"), [f"{markup}\ufffd\ufffd {markup}.py:1"])
        self.assertEqual(self.browser.each("h1, head title"), [f"{name} · Pageloom report", name])
        self.assertEqual(self.browser.each("script, img, link, [src], [onerror]"), [])
        self.assertEqual(self.browser.evaluate("performance.getEntriesByType('resource')"), [])

    def test_it_fits_a_phone(self) -> None:
        job = Job()
        job.allocate(MIB, f"{'long/' * 50}name.py:1:{'x' * 300}")
        self.show(job, "x" * 200, width=390)
        self.browser.click("summary")
        self.assertEqual(self.browser.evaluate("document.documentElement.scrollWidth"), 390)

    def test_a_log_with_no_event_has_a_page_too(self) -> None:
        (self.folder / "log.csv").write_text("title\nThread,Time,Action,Pointer,Size,Stream\n")
        self.show(self.folder / "log.csv")
        self.assertEqual(self.figures(), {"live": 0})
        self.assertIn("nothing to judge", self.browser.each("#verdict")[0])
        self.assertEqual(self.browser.each("#notes li"), ["skipped 1 line(s) of other text"])
