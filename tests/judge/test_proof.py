import random

import pytest

from supervise.judge.proof import find_proof
from supervise.judge.wait_state import parting_look, summarise
from supervise.model.collectives import Collective, FlightRecord
from supervise.model.sample import RankSample, WaitState

MEMBERS = {"a": (0, 1), "b": (0, 1), "all": (0, 1, 2)}


def issued(group, sequence, operation="all_reduce", size=4, finished=False, backend="gloo", **fields):
    return Collective(backend, group, sequence, operation, finished, ((size,),), **fields)


def done(group, sequence, **fields):
    return issued(group, sequence, finished=True, **fields)


def waiter(number, *entries, blocked=True, still=6.0):
    look = WaitState(True, blocked, still_for=still, records=FlightRecord(entries, MEMBERS), records_still_for=still)
    return RankSample(number, number + 1, look=look)


def ended(number, **counters):
    return RankSample(number, number + 1, gone=True, look=parting_look(counters))


def test_different_collectives_at_one_number():
    proof = find_proof([waiter(0, issued("a", 7)), waiter(1, issued("a", 7, "broadcast"))])
    assert "collective 7" in proof and "broadcast" in proof


def test_different_sizes_where_they_must_be_equal():
    assert "5 elements" in find_proof([waiter(0, issued("a", 7)), waiter(1, issued("a", 7, size=5))])


def test_a_cycle_across_groups():
    assert "cycle" in find_proof([waiter(0, done("b", 1), issued("a", 2)), waiter(1, done("a", 1), issued("b", 2))])


def test_a_peer_that_left_without_issuing_it():
    assert "rank 1 exited" in find_proof([waiter(0, issued("a", 7)), ended(1, a=6)])


LEGAL = {
    "a slow collective": [waiter(0, issued("a", 7)), waiter(1, issued("a", 7))],
    "not still for long enough": [waiter(0, issued("a", 7)), waiter(1, issued("a", 7, "broadcast"), still=3)],
    "a member is not waiting": [
        waiter(0, issued("all", 7)),
        waiter(1, issued("all", 7, "broadcast")),
        RankSample(2, 3),
    ],
    "unequal counters": [waiter(0, issued("a", 7), issued("a", 8)), waiter(1, issued("a", 7))],
    "uneven all-to-all": [waiter(0, issued("a", 7, "all_to_all")), waiter(1, issued("a", 7, "all_to_all", size=9))],
    "scatter": [waiter(0, issued("a", 7, "scatter")), waiter(1, issued("a", 7, "scatter", size=0))],
    "two spellings": [waiter(0, issued("a", 7, "all_gather")), waiter(1, issued("a", 7, "_all_gather_base", size=8))],
    "point-to-point": [
        waiter(0, issued("a", 7, "send", point_to_point=True)),
        waiter(1, issued("a", 7, "recv", point_to_point=True)),
    ],
    "two backends under one name": [waiter(0, issued("a", 7)), waiter(1, issued("a", 7, "gather", backend="nccl"))],
    "asynchronous, in crossed order": [
        waiter(0, done("b", 1), issued("a", 2), blocked=False),
        waiter(1, done("a", 1), issued("b", 2), blocked=False),
    ],
    "overlapping a slow one": [waiter(0, issued("a", 2), issued("b", 2)), waiter(1, done("a", 1), issued("b", 2))],
    "a peer that left after issuing it": [waiter(0, issued("a", 7)), ended(1, a=7)],
    "a peer that was killed": [waiter(0, issued("a", 7)), RankSample(1, 2, gone=True)],
    "numbers skewed by batches": [
        waiter(0, issued("a", 7, backend="nccl"), issued("a", 8, "broadcast", backend="nccl")),
        waiter(1, done("a", 7, operation="broadcast", backend="nccl"), issued("a", 8, backend="nccl")),
    ],
}


@pytest.mark.parametrize("pattern", LEGAL)
def test_a_legal_pattern_proves_nothing(pattern):
    assert find_proof(LEGAL[pattern]) == ""


@pytest.mark.parametrize("seed", range(200))
def test_no_moment_of_a_correct_program_is_a_proof(seed):
    """Every rank follows one global order, as far as it has come; what all have issued may or may not be done."""
    rng, numbers, program = random.Random(seed), dict.fromkeys(MEMBERS, 0), []
    for _ in range(30):
        group = rng.choice(list(MEMBERS))
        numbers[group] += 1
        program.append(
            (group, numbers[group], rng.choice(("all_reduce", "broadcast", "all_gather")), rng.randint(1, 3))
        )
    reached = [rng.randint(10, 30) for _ in range(3)]
    complete = rng.randint(5, min(reached))
    ranks = []
    for number in range(3):
        mine = [(i, step) for i, step in enumerate(program[: reached[number]]) if number in MEMBERS[step[0]]]
        ranks.append(waiter(number, *(issued(*step, finished=index < complete) for index, step in mine)))
    assert find_proof(ranks) == ""


def test_a_summary_forgets_an_earlier_group_of_the_same_name_and_groups_that_are_gone():
    entries = (
        issued("a", 9),
        issued("destroyed", 3),
        *(done("a", number) for number in range(1, 9)),
        issued("a", 9, size=2),
    )
    summary = summarise(FlightRecord(entries, MEMBERS))
    assert [entry for entry in summary.collectives if not entry.finished] == [issued("a", 9, size=2)]
    assert summary.members == {"a": (0, 1)}
