import contextlib
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

# Playwright waits for conditions. This limit only ends a test that has already failed.
_PATIENCE_MS = 120_000
expect.set_options(timeout=_PATIENCE_MS)

# Playwright already turns off background networking, sync and reporting. No name resolves either.
_OFFLINE = [
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--disable-domain-reliability",
    "--no-pings",
]


# Not for the session: Playwright holds an event loop open, which other tests could not run beside.
@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if chromium is None:
        pytest.skip("the pages are not tested, because Chromium is not installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=_OFFLINE)


@pytest.fixture
def new_context(browser):
    """Makes browser contexts, which are closed after the test."""
    with contextlib.ExitStack() as stack:

        def make(**options):
            context = browser.new_context(viewport={"width": 1280, "height": 800}, **options)
            context.set_default_timeout(_PATIENCE_MS)
            stack.callback(context.close)
            return context

        yield make


@pytest.fixture
def visit(new_context):
    """Opens a page. Each must fit a phone, follow the dark scheme, and fetch and log nothing."""
    context = new_context(offline=True)
    trouble = []

    def open_page(path):
        page, url = context.new_page(), path.as_uri()
        page.on("request", lambda request: request.url == url or trouble.append(request.url))
        page.on("console", lambda message: trouble.append(message.text))
        page.on("pageerror", lambda error: trouble.append(error.stack))
        page.goto(url)
        assert not trouble
        page.wait_for_selector("h1")
        return page

    yield open_page
    for page in context.pages:
        background = "getComputedStyle(document.body).backgroundColor"
        light = page.evaluate(background)
        page.emulate_media(color_scheme="dark")
        assert page.evaluate(background) != light
        page.set_viewport_size({"width": 360, "height": 700})
        page.wait_for_function("() => document.documentElement.scrollWidth <= 360")
        assert page.locator("main img, main script, main a").count() == 0
        assert not {"NaN", "undefined", "null", "false"} & set(page.text_content("main").split())
    assert not trouble
