"""Reads torch's process groups and Flight Recorder. None of it is public, so each read may fail by itself."""

from __future__ import annotations

import base64
import sys
from typing import Any, Iterable

from .errors import suppress


def counters(c10d: Any) -> dict[str, int]:
    """Operations issued, by group name."""
    found = {}
    for group, name in list(c10d._world.pg_names.items()):
        with suppress(Exception):
            found[str(name)] = int(group._get_sequence_number_for_group())
    return found


def members(c10d: Any) -> dict[str, list[int]]:
    world = c10d._world
    return {str(name): list(world.pg_group_ranks.get(group, ())) for group, name in list(world.pg_names.items())}


def timeouts(c10d: Any) -> list[float]:
    found = []
    for group in list(c10d._world.pg_names):
        with suppress(Exception):
            found += [group._get_backend(device).options._timeout.total_seconds() for device in group._device_types]
    return sorted(set(found))


def call_timeout(c10d: Any, innermost_frames: Iterable[Any]) -> float | None:
    """Of the torch.distributed calls that threads stand in, the longest. NCCL's are known only from its records."""
    found = []
    for frame in innermost_frames:
        if frame.f_code.co_filename != c10d.__file__:
            continue
        arguments = frame.f_locals
        own, group = arguments.get("timeout"), arguments.get("group") or c10d.GroupMember.WORLD
        if own is not None and (frame.f_code.co_name.endswith("barrier") or arguments.get("backend") == "gloo"):
            found.append(own.total_seconds())
        elif "group" in arguments and c10d.get_backend(group) == "gloo":
            found.append(group._get_backend(group._device_types[0]).options._timeout.total_seconds())
    return max(found, default=None)


def recorder_dumps(c10d: Any) -> list[str]:
    """One for gloo and one for NCCL. Never with frames: symbolising them imports torch._dynamo in the rank."""
    native = sys.modules["torch"]._C._distributed_c10d
    recorders = ["_dump_fr_trace"]
    if any("nccl" in str(config).lower() for config in list(c10d._world.pg_backend_config.values())):
        recorders.append("_dump_nccl_trace")
    dumps = []
    for recorder in recorders:
        with suppress(Exception):
            as_json = getattr(native, f"{recorder}_json", None)
            dump = as_json() if as_json else getattr(native, recorder)(True, False, False)
            dumps.append(base64.b64encode(dump).decode())
    return dumps
