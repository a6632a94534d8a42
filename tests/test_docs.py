"""Run the manual's `python` and `sh` examples against a demo server, and check its links."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.app.servers import Server

ROOT_DIRECTORY = Path(__file__).parent.parent
PAGES = sorted([*ROOT_DIRECTORY.glob("*.md"), *ROOT_DIRECTORY.glob("docs/*.md")])
EXAMPLE_PATTERN = re.compile(r"^```(python|sh)\n(.*?)^```", re.MULTILINE | re.DOTALL)
RELATIVE_LINK_PATTERN = re.compile(r"\]\(([^)#:]*)#?([^):]*)\)")
PAGES_WITH_EXAMPLES = [page for page in PAGES if EXAMPLE_PATTERN.search(page.read_text())]
RUN_SHELL_TEMPLATE = (
    "import subprocess; subprocess.run(['bash', '-euo', 'pipefail', '-c', {!r}], check=True)"
)


@pytest.fixture(scope="module")
def demo_server(tmp_path_factory):
    server = Server(tmp_path_factory.mktemp("demo"), "--demo").start()
    yield server
    server.stop()


def build_script(page, port):
    """Join the examples of `page` into one Python script that sends its requests to `port`."""
    text = re.sub(r"(127\.0\.0\.1|localhost):8000", f"127.0.0.1:{port}", page.read_text())
    return "\n".join(
        RUN_SHELL_TEMPLATE.format(code) if language == "sh" else code
        for language, code in EXAMPLE_PATTERN.findall(text)
    )


def list_anchors(page):
    """Return the anchors that GitHub generates for the headings of `page`."""
    headings = re.findall(r"^#+ (.*)", page.read_text().lower(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES_WITH_EXAMPLES, ids=lambda page: page.name)
def test_examples_run_in_empty_directory(page, demo_server, tmp_path):
    (tmp_path / ".venv").symlink_to(sys.prefix)
    search_path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    result = subprocess.run(
        [sys.executable, "-c", build_script(page, demo_server.port)],
        cwd=tmp_path,
        env=os.environ | {"PATH": search_path, "no_proxy": "127.0.0.1"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    for relative_path, anchor in RELATIVE_LINK_PATTERN.findall(page.read_text()):
        target = page.parent / relative_path if relative_path else page
        assert target.exists(), relative_path
        assert not anchor or anchor in list_anchors(target), f"{relative_path}#{anchor}"
