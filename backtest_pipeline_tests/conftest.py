import gc
import os
import shutil
from pathlib import Path

import pytest

# Limit each xdist worker to its share of the cores, unless a test overrides it.
if worker_count := int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 0)):
    os.environ.setdefault("LOKY_MAX_CPU_COUNT", str(max(1, (os.cpu_count() or 1) // worker_count)))

# pytest's warning filters reach forks but not new interpreters, which import this `sitecustomize`.
os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [os.environ.get("PYTHONPATH"), str(Path(__file__).with_name("subprocess_site"))])
)


@pytest.fixture(scope="session")
def shared():
    """Real data and reference figures, kept beside the checkout and not in it."""
    directory = Path(__file__).resolve().parents[2] / "shared"
    if not (directory / "studies").is_dir():
        pytest.skip("the folder of real data is not beside this checkout")
    return directory


@pytest.fixture(scope="module")
def browser():
    """A real, headless Chromium."""
    from playwright.sync_api import sync_playwright

    chromium = shutil.which("chromium") or shutil.which("google-chrome")
    if chromium is None:
        pytest.skip("chromium is not on PATH")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=["--disable-quic"])
        yield browser
        browser.close()


@pytest.fixture
def browser_page(browser):
    with browser.new_page(viewport={"width": 1400, "height": 1000}) as page:
        yield page


@pytest.fixture(scope="module")
def postgres_address():
    """The part of a PostgreSQL URL after "://"."""
    from backtest_pipeline_tests.postgres import start_postgres

    with start_postgres() as address:
        yield address


def pytest_collection_finish():
    """Freeze the heap as the CLI does, so that the collector does not rescan every library."""
    gc.freeze()
    gc.set_threshold(10_000)
