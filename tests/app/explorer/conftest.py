"""One browser and one tab, which all of the explorer's tests share."""

import itertools
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

BROWSER_COMMANDS = ("chromium", "chromium-browser", "google-chrome")
TIMEOUT_MILLISECONDS = 60_000
DESKTOP_VIEWPORT = {"width": 1280, "height": 720}
LOCAL_URL_PREFIXES = ("http://127.0.0.1:", "blob:http://127.0.0.1:")
_model_numbers = itertools.count()


# Not session-scoped: Playwright keeps an event loop running, which breaks `asyncio.run` elsewhere.
@pytest.fixture(scope="package")
def shared_page():
    executable = next(filter(None, map(shutil.which, BROWSER_COMMANDS)), None)
    if executable is None:
        pytest.skip(f"needs one of {', '.join(BROWSER_COMMANDS)} on PATH")
    expect.set_options(timeout=TIMEOUT_MILLISECONDS)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=executable, args=["--disable-gpu"])
        context = browser.new_context(permissions=["clipboard-read", "clipboard-write"])
        context.set_default_timeout(TIMEOUT_MILLISECONDS)
        yield context.new_page()


@pytest.fixture
def page(shared_page):
    """The shared tab, which is reset after the test.

    The test fails on an uncaught error, a CSP violation, a request to another host, or an
    injected `img` element.
    """
    page, violations = shared_page, []
    listeners = {
        "pageerror": lambda error: violations.append(error),
        "console": lambda message: "Policy" in message.text and violations.append(message.text),
        "request": lambda request: (
            request.url.startswith(LOCAL_URL_PREFIXES) or violations.append(request.url)
        ),
    }
    page.set_viewport_size(DESKTOP_VIEWPORT)
    for event, listener in listeners.items():
        page.on(event, listener)
    yield page
    for event, listener in listeners.items():
        page.remove_listener(event, listener)
    page.unroute_all(behavior="ignoreErrors")
    page.context.set_offline(False)
    page.emulate_media(color_scheme="light")
    image_count = page.locator("img").count()
    page.evaluate("sessionStorage.clear()")
    page.goto("about:blank")
    assert not violations
    assert image_count == 1  # The logo.


@pytest.fixture
def open_model(page, server):
    """A function that opens a model in the explorer, and waits for its plot."""

    def open_model(name="roll", version=None):
        page.goto(f"{server.url}/?model={name}" + (f"&version={version}" if version else ""))
        page.wait_for_selector("#embedding[aria-busy=false]")

    return open_model


@pytest.fixture
def model_name(server):
    """An unused model name. The model is deleted after the test."""
    name = f"page-{next(_model_numbers)}"  # A deleted model's version numbers are never reused.
    yield name
    server.http.delete(f"/models/{name}")


@pytest.fixture
def write_file(tmp_path):
    """A function that writes text or bytes to a temporary file, and returns its path."""

    def write_file(name, content):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return write_file
