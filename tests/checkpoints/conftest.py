import pytest

from supervise.checkpoints import writers


@pytest.fixture(autouse=True)
def _saves_are_at_rest(monkeypatch):
    monkeypatch.setattr(writers, "QUIET_BETWEEN_FILES", 0)
