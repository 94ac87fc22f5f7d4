import signal

import pytest

from supervise import log
from supervise.parse import masking
from tests.harness import Bench


def pytest_configure():
    # A script's `&` and nohup ignore these, and jobs would then miss a test's signal. A handler is not inherited.
    for number in (signal.SIGINT, signal.SIGQUIT, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, lambda *_: None)


@pytest.hookimpl(tryfirst=True)  # before xdist reads the groups
def pytest_collection_modifyitems(items):
    for item in items:
        if "bench" in item.fixturenames:
            item.add_marker(pytest.mark.e2e)
        if item.get_closest_marker("platform"):  # a file's platform tests share its servers, so they stay on one worker
            item.add_marker(pytest.mark.xdist_group(item.path.stem))


@pytest.fixture
def bench(tmp_path):
    with Bench(tmp_path) as bench:
        yield bench


@pytest.fixture(autouse=True)
def _no_secrets_from_other_tests(monkeypatch):
    monkeypatch.setattr(masking, "_known", ())


@pytest.fixture(autouse=True)
def said(monkeypatch):
    """What reaches the console from code in this process."""
    monkeypatch.setattr(log, "console", (lines := []).append)
    monkeypatch.setattr(log, "_topics", set())
    return lines
