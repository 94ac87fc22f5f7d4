"""Does an all-reduce get through: over all devices, over pairs, and with peer-to-peer off?"""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

import msgspec

from supervise.doctor.check import Check, CheckStatus, last_line
from supervise.model.durations import format_duration
from supervise.model.record import Record
from supervise.parse.masking import mask
from supervise.system.helpers import run_helper

SCRIPT = Path(__file__).with_name("trials") / "all_reduce.py"
CPU_RANKS = 4
START_SECONDS = 240.0  # for importing torch from a slow filesystem, and waking the devices
P2P_OFF = "NCCL_P2P_DISABLE"
P2P_FIX = (
    f"Run the job with {P2P_OFF}=1. Peer-to-peer over PCIe is usually broken by ACS or the IOMMU: "
    "for full speed, have those turned off for the GPUs' PCIe switches."
)
DEBUG_FIX = "Run this again with NCCL_DEBUG=INFO NCCL_DEBUG_FILE=nccl.%h.%p, and read those files."
HANG_FIX = f"Try NCCL_SHM_DISABLE=1, then NCCL_IB_DISABLE=1 and NCCL_SOCKET_IFNAME=lo. {DEBUG_FIX}"

Group = tuple[int, ...]


class AllReduceResult(Record, frozen=True):
    """How an all-reduce went in one group of devices."""

    outcome: str  # "ok", "hung", "wrong" or "error"
    detail: str = ""


Trial = Callable[[Sequence[Group], bool], list[AllReduceResult]]
"""Runs groups that share no device, all at once; with peer-to-peer on or off."""


def check_collectives(python: str, gpus: int, timeout: float, environ: Mapping[str, str]) -> Iterator[Check]:
    backend = "nccl" if gpus else "gloo"

    def trial(groups: Sequence[Group], peer_to_peer: bool) -> list[AllReduceResult]:
        environment = {"GLOO_SOCKET_IFNAME": "lo", **environ, **({} if peer_to_peer else {P2P_OFF: "1"})}
        command = [python, str(SCRIPT), backend, str(timeout), json.dumps(groups)]
        finished = run_helper(command, START_SECONDS + timeout, env=environment)
        try:
            return msgspec.json.decode(finished.stdout.rstrip().rpartition(b"\n")[2], type=list[AllReduceResult])
        except msgspec.DecodeError:
            return [AllReduceResult("error", last_line(finished.stderr))] * len(groups)

    devices = f"{gpus} GPU(s) with NCCL" if gpus else f"{CPU_RANKS} CPU ranks with gloo"
    return examine(trial, gpus or CPU_RANKS, devices, timeout, can_retry=environ.get(P2P_OFF) != "1")


def examine(trial: Trial, count: int, devices: str, timeout: float, can_retry: bool = True) -> Iterator[Check]:
    """The whole node comes first, with its retry: that is the answer that the user waits for."""
    everyone = [tuple(range(count))]
    yield _tell("all-reduce", f"over {devices}", _try(trial, [everyone], can_retry and count > 1), timeout)
    if count > 2:
        yield _tell("pairs", "between neighbours", _try(trial, neighbour_rounds(count), can_retry), timeout)


def neighbour_rounds(count: int) -> list[list[Group]]:
    """Each device with the next, round the ring, in rounds that use no device twice."""
    rounds: list[list[Group]] = [[(one, one + 1) for one in range(first, count - 1, 2)] for first in (0, 1)]
    if count % 2:
        rounds.append([])
    rounds[-1].append((0, count - 1))
    return rounds


def _try(
    trial: Trial, rounds: Sequence[Sequence[Group]], can_retry: bool
) -> dict[Group, tuple[AllReduceResult, bool | None]]:
    """Each group's result, and whether turning peer-to-peer off cured it."""
    found: dict[Group, tuple[AllReduceResult, bool | None]] = {}
    for groups in rounds:
        results = dict(zip(groups, trial(groups, True), strict=True))
        again = [group for group in groups if can_retry and results[group].outcome in ("hung", "wrong")]
        retried = dict(zip(again, trial(again, False), strict=True)) if again else {}
        for group in groups:
            found[group] = (results[group], retried[group].outcome == "ok" if group in retried else None)
    return found


def _tell(name: str, scope: str, found: Mapping[Group, tuple[AllReduceResult, bool | None]], timeout: float) -> Check:
    failed = {group: outcome for group, outcome in sorted(found.items()) if outcome[0].outcome != "ok"}
    if not failed:
        return Check(name, CheckStatus.OK, f"right sums {scope}" + (f" ({len(found)} pairs)" if len(found) > 1 else ""))
    parts = []
    for group, (result, cured) in failed.items():
        what = {"hung": f"hung for {format_duration(timeout)}", "wrong": "gave a wrong sum"}.get(result.outcome)
        retry = {True: ", and works with peer-to-peer off", False: ", and fails with peer-to-peer off too", None: ""}
        who = f"{group[0]}-{group[1]}" if len(found) > 1 else scope
        parts.append(f"{who}: {what or f'failed ({mask(result.detail)})'}{retry[cured]}")
    if len(found) > len(failed):
        parts.append(f"the other {len(found) - len(failed)} pair(s) work")
    if all(cured for _, cured in failed.values()):
        fix = P2P_FIX
    else:
        fix = HANG_FIX if any(result.outcome == "hung" for result, _ in failed.values()) else DEBUG_FIX
    return Check(name, CheckStatus.FAILED, "; ".join(parts), fix)
