import contextlib
import importlib

import pytest
from click.testing import CliRunner

from supervise import log
from supervise.config import Options
from supervise.model.topology import Topology
from supervise.monitor import notifier
from supervise.rundir import writer
from supervise.rundir.directory import RunDirectory
from tests.report.monitor import Monitor
from tests.report.night import write_night


@pytest.fixture(autouse=True)
def _outside_any_run(monkeypatch):
    monkeypatch.delenv("SUPERVISE_RUN_DIR", raising=False)
    monkeypatch.setenv("no_proxy", "127.0.0.1")


@pytest.fixture(scope="session")
def night(tmp_path_factory):
    """To be read, never changed."""
    return write_night(tmp_path_factory.mktemp("night"))


@pytest.fixture
def cli():
    """Runs a command in this process, and returns what it printed. Errors are raised."""

    def run(name, *arguments):
        command = importlib.import_module(f"supervise.cli.{name}").command
        return (
            CliRunner().invoke(command, list(map(str, arguments)), catch_exceptions=False, standalone_mode=False).stdout
        )

    return run


@pytest.fixture
def watchdog(tmp_path, monkeypatch):
    """Opens a real run directory with what monitors it, as the watchdog does, with a quicker pulse."""
    monkeypatch.setattr(writer, "PERIOD", 0.02)
    monkeypatch.setattr(notifier, "CLOSE_TIMEOUT", 60)  # a loaded machine is not a slow endpoint
    with contextlib.ExitStack() as stack:

        def start(name="run", say=print, node=0, **given):
            log.console = say
            options = Options(run_dir=str(tmp_path / name), **given)
            directory = RunDirectory(options, Topology(node + 1, node))
            stack.callback(directory.close)
            return directory, stack.enter_context(contextlib.closing(Monitor(options, directory)))

        yield start
