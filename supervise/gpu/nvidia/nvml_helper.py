"""The process that talks to the GPU driver: a JSON `Survey` every two seconds, and one for each byte on stdin.

It runs by path with only the standard library and pynvml, to stay small. Any driver call may block for ever, so
each GPU is read on a thread of its own, and the main thread never enters the driver: it reports who is blocked,
and ends the process when stdin closes.
"""

import collections
import json
import os
import select
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import pynvml as nvml

INTERVAL = 2.0
HEALTH_INTERVAL = 60.0
ROUND_TIMEOUT, HEALTH_TIMEOUT = 0.3, 1.5
XIDS_KEPT = 32
NO_INSTANCE = 0xFFFFFFFF
GONE = {nvml.NVML_ERROR_GPU_IS_LOST: "has fallen off the bus", nvml.NVML_ERROR_RESET_REQUIRED: "needs a reset"}
NVLINK_COUNTERS = (
    nvml.NVML_NVLINK_ERROR_DL_REPLAY,
    nvml.NVML_NVLINK_ERROR_DL_RECOVERY,
    nvml.NVML_NVLINK_ERROR_DL_CRC_FLIT,
)


def ask(function: Callable[..., Any] | None, *arguments: object) -> Any:
    """None for whatever this binding, this driver or this GPU does not offer."""
    try:
        return function(*arguments) if function else None
    except nvml.NVMLError:
        return None


class Reader:
    """One GPU or MIG slice. A slice has its own memory and processes, and shares its GPU's health."""

    def __init__(self, index: int, gpu: Any, uuid: str, mig: Any = None) -> None:
        self.gpu = gpu
        self.handle = mig or gpu
        self.instance = ask(nvml.nvmlDeviceGetGpuInstanceId, mig) if mig else None
        pci = ask(nvml.nvmlDeviceGetPciInfo, gpu)
        limit = ask(nvml.nvmlDeviceGetEnforcedPowerLimit, gpu)
        self.state: dict[str, Any] = {
            "uuid": uuid,
            "index": index,
            "name": ask(nvml.nvmlDeviceGetName, self.handle) or "",
            "bus_id": f"{pci.domain:04x}:{pci.bus:02x}:{pci.device:02x}" if pci else "",
            "watts_limit": limit / 1000 if limit else None,
            "usage": None,
            "health": None,
        }
        if mig:
            compute_instance = ask(nvml.nvmlDeviceGetComputeInstanceId, mig)
            self.state["slice_of"] = f"{ask(nvml.nvmlDeviceGetUUID, gpu)}/{self.instance}/{compute_instance}"
        self.xids: collections.deque[dict[str, float]] = collections.deque(maxlen=XIDS_KEPT)
        self.wanted, self.answered = threading.Event(), threading.Event()
        self.health_asked = 0.0
        # Where GPU memory is a NUMA node, as on Grace, the kernel keeps its pages after a process has gone.
        self._counts_memory = ask(getattr(nvml, "nvmlDeviceGetNumaNodeId", None), gpu) is None
        self.busy_since: float | None = None
        self._events = ask(nvml.nvmlEventSetCreate)
        if self._events:
            ask(nvml.nvmlDeviceRegisterEvents, gpu, nvml.nvmlEventTypeXidCriticalError, self._events)
        threading.Thread(target=self._serve, daemon=True).start()

    def report(self) -> dict[str, Any]:
        since = self.busy_since
        return {**self.state, "xids": list(self.xids), "blocked_seconds": time.monotonic() - since if since else 0}

    def _serve(self) -> None:
        health_read = -HEALTH_INTERVAL
        while self.wanted.wait():
            self.wanted.clear()
            self.busy_since = now = time.monotonic()
            self._read_xids(now)
            self.state["usage"] = self._read_usage(now)
            if health_read <= max(self.health_asked, now - HEALTH_INTERVAL):
                health_read = now
                self.state["health"] = self._read_health(now)
            self.busy_since = None
            self.answered.set()

    def _read_xids(self, now: float) -> None:
        for _ in range(1000):
            event = self._events and ask(nvml.nvmlEventSetWait_v2, self._events, 0)
            if not event:
                return
            if self.instance is None or event.gpuInstanceId in (NO_INSTANCE, self.instance):
                # One entry for each code, so that a storm of clean-up Xids cannot push out the one that caused it.
                others = [xid for xid in self.xids if xid["code"] != event.eventData]
                self.xids = collections.deque([*others, {"time": now, "code": event.eventData}], XIDS_KEPT)

    def _read_usage(self, now: float) -> dict[str, Any]:
        usage: dict[str, Any] = {"time": now}
        try:
            rates = nvml.nvmlDeviceGetUtilizationRates(self.handle)
            usage |= {"utilisation": rates.gpu, "memory_utilisation": rates.memory}
        except nvml.NVMLError as error:
            if error.value in GONE:
                return usage | {"lost": GONE[error.value]}
        # A slice's neighbours draw on the same meter.
        if self.handle is self.gpu and (milliwatts := ask(nvml.nvmlDeviceGetPowerUsage, self.gpu)):
            usage["watts"] = milliwatts / 1000
        if self._counts_memory:
            # The first version counts what the driver reserves for itself as used.
            memory = ask(nvml.nvmlDeviceGetMemoryInfo, self.handle, nvml.nvmlMemory_v2)
            memory = memory or ask(nvml.nvmlDeviceGetMemoryInfo, self.handle)
            usage["memory_used"] = memory.used if memory else None
        processes = ask(nvml.nvmlDeviceGetComputeRunningProcesses_v3, self.handle) or []
        processes += ask(nvml.nvmlDeviceGetMPSComputeRunningProcesses_v3, self.handle) or []
        return usage | {"processes": {process.pid: process.usedGpuMemory for process in processes}}

    def _read_health(self, now: float) -> dict[str, Any]:
        rows = ask(nvml.nvmlDeviceGetRemappedRows, self.gpu)
        # The GPU's count would hold the errors of other people's slices; this slice's own come as Xids.
        ecc = self.handle is self.gpu
        kind = (nvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, nvml.NVML_VOLATILE_ECC)
        return {
            "time": now,
            "uncorrected_ecc": ask(nvml.nvmlDeviceGetTotalEccErrors, self.gpu, *kind) if ecc else None,
            "remap_pending": bool(rows[2]) if rows else None,
            "remap_failed": bool(rows[3]) if rows else None,
            "nvlink_errors": self._count_nvlink_errors(),
            "clock_reasons": ask(nvml.nvmlDeviceGetCurrentClocksEventReasons, self.gpu)
            or ask(getattr(nvml, "nvmlDeviceGetCurrentClocksThrottleReasons", None), self.gpu),
        }

    def _count_nvlink_errors(self) -> int | None:
        counts = []
        for link in range(nvml.NVML_NVLINK_MAX_LINKS):
            self.busy_since = time.monotonic()  # many slow calls are not one blocked call
            if ask(nvml.nvmlDeviceGetNvLinkState, self.gpu, link) is None:
                break
            counts += [ask(nvml.nvmlDeviceGetNvLinkErrorCounter, self.gpu, link, kind) for kind in NVLINK_COUNTERS]
        known = [count for count in counts if count is not None]
        return sum(known) if known else None


def find_readers(unreachable: list[str]) -> Iterator[Reader]:
    nvml.nvmlInit()
    for index in range(nvml.nvmlDeviceGetCount()):
        try:
            gpu = nvml.nvmlDeviceGetHandleByIndex(index)
            uuid = nvml.nvmlDeviceGetUUID(gpu)
        except nvml.NVMLError as error:
            # A GPU that a cgroup denies us is no fault, and CUDA does not number it either.
            if error.value != nvml.NVML_ERROR_NO_PERMISSION:
                unreachable.append(f"GPU {index} cannot be opened: {error}")
            continue
        mode = ask(nvml.nvmlDeviceGetMigMode, gpu)
        if not mode or mode[0] != nvml.NVML_DEVICE_MIG_ENABLE:
            yield Reader(index, gpu, uuid)
            continue
        for slot in range(ask(nvml.nvmlDeviceGetMaxMigDeviceCount, gpu) or 0):
            mig = ask(nvml.nvmlDeviceGetMigDeviceHandleByIndex, gpu, slot)
            if mig and (uuid := ask(nvml.nvmlDeviceGetUUID, mig)):
                yield Reader(index, gpu, uuid, mig)


class Driver:
    """NVML and its GPUs, read on threads that may block for ever."""

    def __init__(self) -> None:
        self._began = time.monotonic()
        self._readers: list[Reader] = []
        self._unreachable: list[str] = []
        self._error = ""
        self._started = threading.Event()
        threading.Thread(target=self._start, daemon=True).start()

    def _start(self) -> None:
        try:
            self._readers = list(find_readers(self._unreachable))
            self._error = "" if self._readers else "; ".join(self._unreachable) or "the driver lists no GPU"
        except Exception as error:  # fail open: a binding that does not fit the driver can raise anything
            self._error = str(error) or type(error).__name__
        self._started.set()

    def survey(self, with_health: bool) -> dict[str, Any]:
        if not self._started.wait(INTERVAL):
            return {"blocked_seconds": time.monotonic() - self._began}
        for reader in self._readers:
            if with_health:
                reader.health_asked = time.monotonic()
            reader.answered.clear()
            reader.wanted.set()
        deadline = time.monotonic() + (HEALTH_TIMEOUT if with_health else ROUND_TIMEOUT)
        for reader in self._readers:
            reader.answered.wait(max(deadline - time.monotonic(), 0))
        devices = [reader.report() for reader in self._readers]
        return {"devices": devices, "unreachable": self._unreachable, "error": self._error}


def main() -> None:
    driver, asked = Driver(), True
    try:
        while True:
            survey = driver.survey(with_health=asked)
            print(json.dumps(survey), flush=True)
            asked = bool(select.select([0], [], [], INTERVAL)[0])
            if survey.get("error") or (asked and not os.read(0, 4096)):
                return
    except BrokenPipeError:
        return
    finally:
        os._exit(0)  # an ordinary exit would run the driver's destructors, which can block too


if __name__ == "__main__":
    main()
