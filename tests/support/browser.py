"""Opens a report in a real Chromium that has no network, and fails on any request or complaint."""

import shutil
from contextlib import contextmanager

from playwright.sync_api import sync_playwright

_QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@contextmanager
def chromium(cannot_run):
    program = shutil.which("chromium") or cannot_run("needs a browser: apt-get install chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=program, args=[*_QUIET, "--host-resolver-rules=MAP * ~NOTFOUND"]
        )


@contextmanager
def open_report(browser, path, width=1280):
    """Yield the page with the report at `path`, once its charts are drawn."""
    with browser.new_context(offline=True, viewport={"width": width, "height": 900}) as context:
        context.set_default_timeout(180_000)
        page, complaints, address = context.new_page(), [], path.resolve().as_uri()
        page.on("console", lambda message: complaints.append(message.text))
        page.on("pageerror", lambda error: complaints.append(str(error)))
        page.on("dialog", lambda dialog: (complaints.append(dialog.message), dialog.dismiss()))
        page.on("request", lambda get: get.url == address or get.url.startswith("blob:") or complaints.append(get.url))
        page.goto(address)
        assert not complaints
        page.wait_for_selector("body[data-drawn]")
        yield page
        assert not complaints


def chart_traces(page, chart):
    """Return a chart's traces as plotly holds them."""
    return page.evaluate("id => document.getElementById(id).data", chart)
