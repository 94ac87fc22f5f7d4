"""The doctor's trials, in order."""

import os
import shutil
import sys
from collections.abc import Iterator, Mapping

from supervise.doctor import machine
from supervise.doctor.check import Check, CheckStatus, Place
from supervise.doctor.collectives import check_collectives
from supervise.doctor.trial_rank import OTHER_PYTHON, start_trial_rank


def find_jobs_python() -> str:
    """The one that torchrun on PATH would run, which need not be supervise's own."""
    beside = os.path.dirname(shutil.which("torchrun") or "")
    found = (shutil.which(name, path=folder) for folder in (beside, None) for name in ("python", "python3"))
    return next(filter(None, found), sys.executable)


def examine(
    python: str, run_dir: str, collectives_timeout: float | None, place: Place, environ: Mapping[str, str]
) -> Iterator[Check]:
    with start_trial_rank(python, environ) as trial_rank:
        yield from trial_rank.examine(place)
    facts = trial_rank.facts
    yield from machine.check_gpus(environ, place, 0 if "rocm" in facts.torch else facts.gpus)
    yield machine.check_kernel_log(place)
    yield machine.check_run_directory(run_dir, place)
    yield machine.check_shared_memory(place)
    yield from machine.check_nccl_settings(environ)
    yield machine.check_nsys(environ)
    if collectives_timeout and facts.torch:
        yield from check_collectives(python, facts.gpus, collectives_timeout, environ)
    elif collectives_timeout:
        yield Check("all-reduce", CheckStatus.FAILED, f"{python} has no torch to try it with", OTHER_PYTHON)
