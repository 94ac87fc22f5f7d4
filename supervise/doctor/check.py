"""The result of one trial, and the kind of place that its fix must fit."""

import os
from collections.abc import Mapping
from enum import Enum

import msgspec

from supervise.parse.masking import mask


class CheckStatus(str, Enum):
    """How a check went."""

    OK = "ok"
    SKIPPED = "skipped"  # an optional part is not here
    WARNING = "warning"
    FAILED = "failed"


class Check(msgspec.Struct, frozen=True):
    """One line of the doctor's report."""

    name: str
    status: CheckStatus
    detail: str
    fix: str = ""


class Place(str, Enum):
    """Where this runs, which decides the fix."""

    KUBERNETES = "kubernetes"
    SLURM = "slurm"
    DOCKER = "docker"
    HOST = "host"


def find_place(environ: Mapping[str, str]) -> Place:
    if "KUBERNETES_SERVICE_HOST" in environ:
        return Place.KUBERNETES
    if "SLURM_JOB_ID" in environ:
        return Place.SLURM
    if os.path.exists("/.dockerenv") or os.path.exists("/run/.containerenv"):
        return Place.DOCKER
    return Place.HOST


def last_line(output: str) -> str:
    """What a failed program had to say: the end of a traceback is its error."""
    lines = [line.strip() for line in output.splitlines() if line.strip()]
    return mask(lines[-1][:300]) if lines else "it said nothing"
