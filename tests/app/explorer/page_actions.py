"""User actions on the explorer page, queries of its state, and interception of its requests."""

import numpy as np

PHONE_VIEWPORT = {"width": 360, "height": 700}
HTML_INJECTION = "<img src=x onerror=alert(1)>"
_WAIT_FOR_FRAME_SCRIPT = "new Promise(requestAnimationFrame)"
_MEASURE_MARKERS_SCRIPT = """() => {
  const canvas = document.querySelector("#plot .markers");
  const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
  const pixels = new Uint32Array(data.buffer).filter(Boolean);
  return { color_count: new Set(pixels).size, pixel_count: pixels.length };
}"""
_MEASURE_BRIGHTNESS_SCRIPT = """(selector) => {
  const canvas = document.querySelector(selector);
  const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
  const values = [];
  for (let i = 0; i < data.length; i += 4) {
    if (data[i + 3] > 100) values.push((data[i] + data[i + 1] + data[i + 2]) / 3);
  }
  return values.length ? [d3.min(values), d3.median(values), d3.max(values)] : null;
}"""


def drop_files(page, selector, *paths):
    """Drag files onto an element, through the browser's own input handling."""
    page.locator(selector).scroll_into_view_if_needed()
    box = page.locator(selector).bounding_box()
    data = {"items": [], "files": list(map(str, paths)), "dragOperationsMask": 1}
    event = {"x": box["x"] + 10, "y": max(box["y"], 0) + 10, "data": data}
    session = page.context.new_cdp_session(page)
    for event_type in "dragEnter", "dragOver", "drop":
        session.send("Input.dispatchDragEvent", {"type": event_type, **event})
    session.detach()


def get_button(page, label):
    return page.get_by_role("button", name=label, exact=True)


def get_role_radio(page, column_name, role_label):
    return page.get_by_role("radiogroup", name=column_name, exact=True).get_by_label(role_label)


def choose_file(container, button_label, path):
    """Click a button that opens the file dialog, in a page or a locator, and select `path`."""
    button = get_button(container, button_label)
    with button.page.expect_file_chooser() as chooser:
        button.click()
    chooser.value.set_files(path)


def download_file(page, button_label):
    """Click a button that starts a download, and return the path of the downloaded file."""
    with page.expect_download() as download:
        get_button(page, button_label).click()
    return download.value.path()


def press_plot_keys(page, *keys):
    page.focus("#plot")
    for key in keys:
        page.keyboard.press(key)


def select_two_points(page):
    page.wait_for_selector(".selectable")
    press_plot_keys(page, *["ArrowLeft"] * 3, "Enter", *["ArrowRight"] * 5, "Enter")


def measure_markers(page):
    """Return the `color_count` and the `pixel_count` of the markers on the plot."""
    page.evaluate(_WAIT_FOR_FRAME_SCRIPT)
    return page.evaluate(_MEASURE_MARKERS_SCRIPT)


def measure_brightness(page, selector):
    """Return the minimum, median and maximum brightness (0 to 255) of a canvas's drawn pixels."""
    for _ in range(2):  # A theme change is dispatched in one frame, and may be drawn in the next.
        page.evaluate(_WAIT_FOR_FRAME_SCRIPT)
    return page.evaluate(_MEASURE_BRIGHTNESS_SCRIPT, selector)


def capture_overlay(page):
    """Return the image of the canvas that holds the grid, the circles and the links."""
    page.evaluate(_WAIT_FOR_FRAME_SCRIPT)
    return page.locator("#plot .overlay").evaluate("(canvas) => canvas.toDataURL()")


def get_center(page, selector):
    """Return the pixel position of an element's center, after the next frame."""
    page.evaluate(_WAIT_FOR_FRAME_SCRIPT)
    box = page.locator(selector).bounding_box()
    return np.array([box["x"] + box["width"] / 2, box["y"] + box["height"] / 2])


class PausedRoute:
    """Pauses the page's requests that match `url_pattern` and `method`, until `resume`."""

    def __init__(self, page, url_pattern, method=None):
        self._method = method
        self._page, self._paused_routes, self._is_resumed = page, [], False
        page.route(url_pattern, self._handle_route)

    def _handle_route(self, route):
        if self._is_resumed or self._method not in (None, route.request.method):
            route.continue_()
        else:
            self._paused_routes.append(route)

    def wait_for_request(self):
        while not self._paused_routes:
            self._page.wait_for_timeout(10)

    def resume(self):
        """Wait for the first request, and then let it and all later ones continue."""
        self.wait_for_request()
        self._is_resumed = True
        for route in self._paused_routes:
            route.continue_()


def patch_responses(page, url_pattern, patch):
    """Call `patch` to modify the JSON body of each response that matches `url_pattern`."""

    def handle_route(route):
        body = route.fetch().json()
        patch(body)
        route.fulfill(json=body)

    page.route(url_pattern, handle_route)


def patch_descriptions(page, **fields):
    """Set `fields` in each description that `GET /models` returns."""
    patch_responses(
        page, "**/models", lambda response: [model.update(fields) for model in response["models"]]
    )
