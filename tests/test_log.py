import pytest

from supervise import log
from supervise.parse.masking import learn_secrets, mask_data
from tests.harness import python


def test_an_ignored_error_leaves_its_traceback_ever_less_often():
    log.render(False, mask_data)
    for _ in range(120):
        with log.suppress(KeyError):
            {}["absent"]
    text = log.render(False, mask_data)
    assert text.count("KeyError: 'absent'") == 3 and "occurrence 100" in text and "test_log.py" in text
    with pytest.raises(ValueError), log.suppress(KeyError):
        int("x")


def test_verbose_prints_only_what_the_console_has_not_had(said):
    log.render(False, mask_data)
    log.info("for all")
    log.debug("a detail", rank=3)
    text = log.render(True, mask_data)
    assert "for all" in text and "rank=3" in text
    assert len(said) == 2 and "a detail" in said[1]


@pytest.mark.parametrize("verbose", [True, False])
def test_a_run_keeps_a_masked_debug_log_with_the_probes_errors(bench, verbose):
    job = """
import os, time, torch
class Unnamed(os.PathLike):
    def __fspath__(self):
        raise RuntimeError("no path for " + os.environ["HF_TOKEN"])
torch.optim.SGD([torch.ones(1, requires_grad=True)]).step()
try:
    torch.save({}, Unnamed())
except RuntimeError:
    while "no path for" not in open("run/debug.log").read():
        time.sleep(0.05)
"""
    options = ("--checkpoint-dir", "out", "--timeout", "3m", *["--verbose"] * verbose)
    run = bench.run(python(job), *options, env={"HF_TOKEN": "Zq81xLm20Pw7Rt55"})
    text = (run.run_dir / "debug.log").read_text()
    assert "watching steps" in text and "finished" in text and "RuntimeError: no path for ***" in text
    assert ("the probe ignored an error" in run.stderr) is verbose and "Zq81" not in text + run.stderr


def test_a_secret_is_neither_quoted_nor_cut_before_it_is_masked():
    learn_secrets({"DB_PASSWORD": (secret := "Zq81xLm2\\0Pw7Rt55")})
    log.debug("failed", reason=f"no login with {secret}")
    with log.suppress(ValueError):
        raise ValueError("x" * 989 + f" {secret}")
    assert "Zq81" not in log.render(False, mask_data)
