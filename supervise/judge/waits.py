"""What the waiting ranks of a stalled job show together: whether it could still go on, and until when."""

from collections import Counter

from supervise.judge.life import WAITER_DATA_FLOOR, is_waiting
from supervise.model.sample import Sample, WaitState


def all_arrived(sample: Sample) -> bool:
    """No rank is on its way: all wait, either in one collective or with no thread left that could move."""
    live = [rank for rank in sample.ranks if not rank.gone]
    if not live or not all(map(is_waiting, live)) or len(sample.ranks) < (sample.world_size or 0):
        return False
    looks = [rank.look for rank in live if rank.look]
    present = Counter(collective for look in looks for collective in look.open_collectives)
    return all(look.blocked and not look.free_thread for look in looks) or any(
        count == size for (_, size), count in present.items()
    )


def broken_rank(sample: Sample) -> str:
    """A rank that cannot come to those who wait, in words; empty if there is none."""
    failed = {rank for gpu in sample.gpus if any(fault.hardware for fault in gpu.faults) for rank in gpu.ranks}
    for rank in sample.ranks:
        if rank.gone or not (rank.state == "T" or rank.in_driver or rank.rank in failed):
            continue
        if not any(is_waiting(other) for other in sample.ranks if other is not rank):
            continue
        if rank.state == "T":
            return f"rank {rank.rank} is stopped by a signal"
        return f"rank {rank.rank} is {'stuck in the GPU driver' if rank.in_driver else 'on a failed GPU'}"
    return ""


def first_to_time_out(sample: Sample) -> WaitState | None:
    """Of the waiters whose call has a known timeout. One that moves data renews its timeout with each piece."""
    waiters = (rank.look for rank in sample.ranks if is_waiting(rank) and (rank.own.data or 0) < WAITER_DATA_FLOOR)
    timed = (look for look in waiters if look and look.timeout_in is not None)
    return min(timed, key=lambda look: look.timeout_in or 0, default=None)
