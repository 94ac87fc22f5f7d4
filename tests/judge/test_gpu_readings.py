"""From NVML's numbers to whose GPU it is and what it does."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from supervise.gpu.claims import Claim, claim_devices, visible_devices
from supervise.gpu.faults import weigh_fault
from supervise.gpu.history import begin_history, extend_history, memory_left_behind
from supervise.model.capture import Process, Role
from supervise.model.devices import Device, Usage
from supervise.model.gpus import GpuFault

GIB = 1 << 30
NODE = [
    Device(f"GPU-{name}", index, "H100", f"0000:{index}0:00") for index, name in enumerate(["aa1", "aa2", "b", "c"])
]


def history_of(*readings, limit=700, own=None):
    usages = [Usage(float(second), **reading) for second, reading in enumerate(readings)]
    history = begin_history(usages[0], 0.0)
    for usage in usages:
        history = extend_history(history, Device("GPU-a", 0, watts_limit=limit), usage, own or {})
    return history


def load(utilisation, memory, watts, **more):
    return {"utilisation": utilisation, "memory_utilisation": memory, "watts": watts, **more}


def rank(number, **environment):
    return Process(500 + number, 1, 1, "python", Role.RANK, number, number, environment=environment)


@pytest.mark.parametrize(
    ("limit", "readings", "activity"),
    [
        (700, [load(0, 0, 130), load(99, 50, 650), load(100, 0, 152)], "spinning"),
        (700, [load(0, 0, 70), load(100, 0, 152)], "spinning"),  # the very first collective hangs
        (700, [load(0, 0, 70), load(40, 5, 170), load(100, 0, 152)], "spinning"),  # a light job
        (300, [load(0, 0, 70), load(99, 60, 295), load(100, 0, 140)], "spinning"),
        (700, [load(99, 50, 650), load(100, 0, 600)], "working"),  # a kernel that lives in its caches
        (700, [load(99, 50, 650), load(100, 12, 160)], "working"),  # a large, slow collective
        (700, [load(0, 0, 124), load(100, 0, 127)], "spinning"),  # read on an H100: a kernel that sleeps
        (700, [load(0, 0, 124), load(98, 0, 208)], "unknown"),  # the same: an SVD
        (700, [load(0, 0, 124), load(99, 0, 134)], "unknown"),  # the same: a graph of small kernels
        (700, [load(99, 50, 650), load(30, 0, 140)], "working"),
        (700, [load(99, 50, 650), load(0, 0, 400)], "idle"),  # power is averaged, and lags
        (700, [load(99, 50, 650), load(100, 0, None)], "unknown"),
        (None, [load(100, 0, 150)], "unknown"),
        (700, [load(99, 50, 650, processes={9: GIB})] * 2, "unknown"),  # a stranger computes here too
    ],
)
def test_activity_is_judged_against_the_jobs_own_history(limit, readings, activity):
    assert history_of(*readings, limit=limit).activity.value == activity


def test_the_drivers_memory_scrub_is_not_the_job_having_been_busy():
    assert not history_of(load(100, 100, 200), load(0, 0, 70)).been_busy


@pytest.mark.parametrize(
    ("value", "indices"),
    [
        ("2,0", [2, 0]),
        (" 3, 1 ", [3, 1]),
        ("GPU-b,GPU-AA2", [2, 1]),
        ("GPU-aa", []),
        ("1,7,2", [1]),
        ("0,-1,2", [0]),
        ("", []),
        ("NoDevFiles", []),
    ],
)
def test_visible_devices_are_read_as_cuda_reads_them(value, indices):
    assert visible_devices(NODE, {"CUDA_VISIBLE_DEVICES": value}).uuids == tuple(NODE[i].uuid for i in indices)


@settings(derandomize=True, deadline=None)
@given(st.text("0123456789,-GPUMIabc²/ "))
def test_any_value_gives_distinct_devices_of_the_node(value):
    uuids = visible_devices(NODE, {"CUDA_VISIBLE_DEVICES": value}).uuids
    assert len(set(uuids)) == len(uuids) and set(uuids) <= {device.uuid for device in NODE}


def test_a_slice_answers_to_its_old_style_name():
    slices = [Device(f"MIG-{n}", 0, slice_of=f"GPU-a/{n}/0") for n in (1, 2)]
    assert visible_devices(slices, {"CUDA_VISIBLE_DEVICES": "MIG-GPU-a/2/0"}).uuids == ("MIG-2",)


def test_no_rank_is_guessed_onto_a_gpu_among_mixed_models():
    mixed = [Device("GPU-a", 0, "T4", "0000:01:00"), Device("GPU-b", 1, "H100", "0000:02:00")]
    assert set(claim_devices(mixed, {}, [rank(0), rank(1)], {}, False).values()) == {Claim(sure=False)}
    by_bus = [rank(n, CUDA_DEVICE_ORDER="PCI_BUS_ID") for n in (0, 1)]
    assert claim_devices(mixed, {}, by_bus, {}, False) == {"GPU-a": Claim((0,)), "GPU-b": Claim((1,))}


def test_ranks_that_state_no_local_rank_are_taken_in_order():
    spawned = [Process(500 + number, 1, 1, "python", Role.RANK, number) for number in (9, 8)]
    assert claim_devices(NODE, {}, spawned, {}, False) == {"GPU-aa1": Claim((8,)), "GPU-aa2": Claim((9,))}


def test_listed_pids_beat_custom_and_a_stray_context_is_not_a_home():
    own = {500: 0, 501: 1}
    histories = {
        "GPU-aa1": history_of({}, {"processes": {500: GIB // 2, 501: 9 * GIB}}, own=own),
        "GPU-c": history_of({}, {"processes": {500: 9 * GIB}}, own=own),
    }
    assert claim_devices(NODE, histories, [rank(0), rank(1)], {}, True) == {
        "GPU-aa1": Claim((1,)),
        "GPU-c": Claim((0,)),
    }


def test_a_job_that_never_touched_a_gpu_is_sure_of_none():
    histories = {device.uuid: history_of({"memory_used": 0}, {"memory_used": 0}) for device in NODE}
    assert not any(claim.sure for claim in claim_devices(NODE, histories, [rank(0), rank(1)], {}, True).values())


def test_one_process_in_a_container_is_sure_only_of_what_it_was_handed():
    histories = {device.uuid: history_of({"memory_used": 0}, {"memory_used": 9 * GIB}) for device in NODE}
    sure = [uuid for uuid, claim in claim_devices(NODE, histories, [rank(0)], {}, False).items() if claim.sure]
    assert sure == ["GPU-aa1"]
    handed = claim_devices(NODE, histories, [rank(0, CUDA_VISIBLE_DEVICES="2,3")], {}, False)
    assert handed == {"GPU-b": Claim((0,)), "GPU-c": Claim((0,))}


@pytest.mark.parametrize(
    ("before", "after", "left"),
    [
        ({"memory_used": 0}, {"memory_used": 9 * GIB}, 9),
        ({"memory_used": 0}, {"memory_used": 9 * GIB, "processes": {500: 9 * GIB}}, 9),
        ({"memory_used": 0}, {"memory_used": GIB // 10}, 0),
        ({"memory_used": GIB, "processes": {9: GIB}}, {"memory_used": 9 * GIB, "processes": {9: 9 * GIB}}, 0),
        ({"memory_used": 0}, {"memory_used": 9 * GIB, "processes": {9: None}}, 0),
        ({"memory_used": 5 * GIB}, {"memory_used": 9 * GIB}, 0),  # an unlisted stranger has grown
        ({"memory_used": 0}, load(90, 40, 500, memory_used=9 * GIB), 0),  # an unlisted stranger has come
        ({}, {"memory_used": 9 * GIB}, 0),
    ],
)
def test_only_the_jobs_own_memory_counts_as_left_behind(before, after, left):
    assert memory_left_behind(history_of(before, after, own={500: 0})) == left * GIB


def test_a_fault_that_the_job_outlived_or_may_not_own_is_not_blamed():
    fault = GpuFault("xid", "Xid 74", hardware=True)
    assert weigh_fault(fault, True, 5010, {fault: 5000}).hardware
    assert not weigh_fault(fault, True, 9000, {fault: 5000}).hardware
    assert not weigh_fault(fault, False, 5010, {fault: 5000}).hardware
