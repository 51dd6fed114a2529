"""One real browser for the tests of this folder."""

import contextlib
import dataclasses
import functools
import shutil

import awkward_module
import generated_report
import pytest

from collage.runtime.format import archive
from collage.tools.cli import main

DESKTOP = {"viewport": {"width": 1280, "height": 800}}
QUIET = ["gpu", "quic", "background-networking", "component-update", "sync"]
RUNNING = contextlib.ExitStack()


@functools.cache
def browser():
    api = pytest.importorskip("playwright.sync_api")
    names = ("chromium", "chromium-browser", "google-chrome")
    if not (path := next(filter(None, map(shutil.which, names)), None)):
        pytest.skip("Chromium is not installed")
    chromium = RUNNING.enter_context(api.sync_playwright()).chromium
    flags = [f"--disable-{name}" for name in QUIET]
    RUNNING.callback(browser.cache_clear)
    return RUNNING.enter_context(chromium.launch(executable_path=path, args=flags))


@functools.cache
def desktop():
    RUNNING.callback(desktop.cache_clear)
    return browser().new_page(**DESKTOP, offline=True)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown(item, nextitem):
    """Playwright holds this thread's event loop, which the tests of other folders may need."""
    try:
        return (yield)
    finally:
        if nextitem is None or nextitem.path.parent != item.path.parent:
            RUNNING.close()


@pytest.fixture
def tab(request):
    """Any error, dialog or request for something other than the page fails the test."""
    device, trouble = getattr(request, "param", None), []
    tab = browser().new_page(**device, offline=True) if device else desktop()
    listeners = {
        "pageerror": lambda error: trouble.append(error),
        "console": lambda message: message.type == "error" and trouble.append(message.text),
        "dialog": lambda dialog: (trouble.append(dialog.message), dialog.dismiss()),
        "request": lambda r: r.url.endswith("/page.html") or trouble.append(r.url),
    }
    for event, listener in listeners.items():
        tab.on(event, listener)
    yield tab
    tab.mouse.move(0, 0)
    for event, listener in listeners.items():
        tab.remove_listener(event, listener)
    if device:
        tab.close()
    assert not trouble


@pytest.fixture
def visit(tab, tmp_path):
    """Opens the page of a module's file."""

    def visit(path):
        assert main(["inspect", str(path), "--html", str(tmp_path / "page.html")]) == 0
        tab.goto((tmp_path / "page.html").as_uri())

    return visit


@pytest.fixture
def show(visit, tmp_path):
    """Opens the real module's page, or one for a generated graph or a report. Gives the report."""

    def show(reads=None, name="m", report=None, **options):
        contents, path = awkward_module.module().contents, tmp_path / f"{name}.collage"
        if reads is not None:
            report = generated_report.report(reads, **options)
        contents = dataclasses.replace(contents, report=report or contents.report)
        archive.write(contents, path)
        visit(path)
        return contents.report

    return show
