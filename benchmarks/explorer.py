"""The explorer in headless Chromium with no GPU: python -m benchmarks.explorer [POINTS]"""

import shutil
import sys
import tempfile
import time
from pathlib import Path

import joblib
import numpy as np
from playwright.sync_api import sync_playwright

from benchmarks.common import make_noisy_roll, print_table
from benchmarks.servers import run_isomap_server
from converter import FastIsomap

# Dispatches one event of `type` per frame, and returns the milliseconds between frames.
FRAME_INTERVALS_SCRIPT = """async (type) => {
  const plot = document.querySelector("#plot");
  const box = plot.getBoundingClientRect();
  const times = [];
  for (let i = 0; i < 120; i++) {
    const event = { clientX: box.x + 200 + 3 * i, clientY: box.y + box.height / 2, bubbles: true };
    const deltaY = i % 40 < 20 ? -30 : 30;
    const key = i % 40 < 20 ? "ArrowLeft" : "ArrowRight";
    const classes = { wheel: WheelEvent, pointermove: PointerEvent, keydown: KeyboardEvent };
    plot.dispatchEvent(new classes[type](type, { ...event, deltaY, key }));
    times.push(await new Promise(requestAnimationFrame));
  }
  return times.slice(1).map((time, i) => time - times[i]);
}"""


def measure_frame_rates(browser, url):
    for pixel_ratio in 1, 2:
        page = browser.new_page(
            viewport={"width": 1440, "height": 900}, device_scale_factor=pixel_ratio
        )
        start = time.perf_counter()
        page.goto(url)
        page.wait_for_selector("#legend li")
        load_seconds = time.perf_counter() - start
        page.wait_for_selector("#diagnostics-report .chart", timeout=120_000)
        intervals_ms = [
            page.evaluate(FRAME_INTERVALS_SCRIPT, event)
            for event in ("wheel", "pointermove", "keydown")
        ]
        frame_rates = map(float, 1000 / np.mean(intervals_ms, axis=1))
        yield pixel_ratio, load_seconds, *frame_rates, float(np.max(intervals_ms))
        page.close()


def main(point_count=100_000):
    model = FastIsomap(n_neighbors=10, n_landmarks=20).fit(make_noisy_roll(point_count))
    with tempfile.TemporaryDirectory() as directory, sync_playwright() as playwright:
        joblib.dump(model, Path(directory, "roll.joblib"))
        with run_isomap_server(directory) as server:
            browser = playwright.chromium.launch(
                executable_path=shutil.which("chromium"), args=["--disable-gpu"]
            )
            rate_headers = [f"{action}, frames/s" for action in ("zoom", "hover", "arrow keys")]
            print_table(
                f"The explorer, swiss roll of {point_count:,}",
                ["pixel ratio", "open, s", *rate_headers, "slowest frame, ms"],
                measure_frame_rates(browser, server.url),
            )


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
