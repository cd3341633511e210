"""Chromium, kept to loopback. Screenshots go to the folder in SCREENSHOTS, if that is set."""

import os
import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright

_QUIET = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
    "--no-first-run",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@contextmanager
def browser_page(user=None):
    """With a user, it knows the password of their MLflow."""
    if not (program := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs chromium on PATH")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=_QUIET)
        login = user and {
            "username": "anyone",
            "password": (user.workspace / "services/mlflow-password").read_text(),
            "origin": f"http://127.0.0.1:{user.mlflow_port}",
        }
        page = browser.new_page(viewport={"width": 1280, "height": 860}, http_credentials=login)
        page.set_default_timeout(60_000)
        try:
            yield page
        finally:
            screenshot(page, "last")
            browser.close()


def screenshot(page, name):
    if folder := os.environ.get("SCREENSHOTS"):
        page.wait_for_timeout(3000)  # the graph is animated
        page.screenshot(path=Path(folder, f"{name}.png"))
