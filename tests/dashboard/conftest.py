import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.api.staging import stage
from tests.servers import DEADLINE_S

expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    """By module: Playwright holds the thread's event loop, which other tests need."""
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    if not path:
        stop = pytest.fail if os.environ.get("CONVTUNE_REQUIRE_CHROMIUM") else pytest.skip
        stop("chromium is not on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture
def visit(browser):
    """Opens a page. A script error, a breach of the policy or a foreign request fails the test."""
    contexts, faults = [], []

    def open_page(server, path, **options):
        contexts.append(browser.new_context(base_url=server.url, **options))
        page = contexts[-1].new_page()
        page.set_default_timeout(1000 * DEADLINE_S)
        page.on("pageerror", faults.append)
        page.on("console", lambda line: "Security Policy" in line.text and faults.append(line.text))
        page.on("request", lambda one: one.url.startswith(server.url) or faults.append(one.url))
        page.goto(path)
        return page

    yield open_page
    for context in contexts:
        context.close()
    assert not faults


@pytest.fixture(scope="module")
def staged(tmp_path_factory):
    with stage(tmp_path_factory.mktemp("staged")) as running:
        yield running
