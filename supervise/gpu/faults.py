"""What is wrong with a GPU, and whether that can be why this attempt failed."""

from collections.abc import Iterator, Mapping

from msgspec.structs import replace

from supervise.model.devices import Device, Health
from supervise.model.gpus import GpuFault
from supervise.model.xids import describe_xid, is_hardware_xid

# A fault that breaks a job does so at once. After this much more real work, it is history.
OUTLIVED_AFTER = 300.0
SLOWDOWNS = {0x08: "hardware slowdown", 0x20: "thermal slowdown", 0x40: "overheating", 0x80: "power brake"}


def find_faults(device: Device, before: Health | None, launched: float) -> Iterator[GpuFault]:
    """`before` is the health at the launch: what was already so then is told, but explains nothing."""
    if device.usage and device.usage.lost:
        yield GpuFault("lost", f"the driver says that the GPU {device.usage.lost}", hardware=True)
    for xid in device.xids:
        if xid.time >= launched:
            yield GpuFault("xid", describe_xid(xid.code), is_hardware_xid(xid.code))
    if not before or not (now := device.health):
        return
    if errors := _rise(before.uncorrected_ecc, now.uncorrected_ecc):
        yield GpuFault("ecc", f"uncorrected ECC errors rose by {errors} during this attempt", hardware=True)
    if now.remap_failed:
        is_new = before.remap_failed is False
        when = "during this attempt" if is_new else "before this attempt"
        yield GpuFault("row-remap", f"a memory row could not be remapped {when}", hardware=is_new)
    elif now.remap_pending:
        yield GpuFault("row-remap", "a memory row waits for a GPU reset to be remapped", hardware=False)
    # The link retries these itself; one that it cannot mend raises an Xid.
    if errors := _rise(before.nvlink_errors, now.nvlink_errors):
        yield GpuFault("nvlink", f"NVLink errors rose by {errors} during this attempt", hardware=False)
    if reasons := [name for bit, name in SLOWDOWNS.items() if (now.clock_reasons or 0) & bit]:
        yield GpuFault("throttle", f"clocks are held down by {' and '.join(reasons)}", hardware=False)


def weigh_fault(fault: GpuFault, sure: bool, worked: float, worked_before: Mapping[GpuFault, float]) -> GpuFault:
    """Take the blame off a fault that cannot be this job's trouble. The last two are seconds of real GPU work."""
    if fault.hardware and not sure:
        return replace(fault, text=f"{fault.text}; the job is not known to use this GPU", hardware=False)
    if fault.hardware and worked - worked_before[fault] > OUTLIVED_AFTER:
        return replace(fault, text=f"{fault.text}; the job went on working after it", hardware=False)
    return fault


def _rise(before: int | None, now: int | None) -> int:
    return 0 if before is None or now is None else max(now - before, 0)
