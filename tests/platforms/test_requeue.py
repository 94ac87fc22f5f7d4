import pytest

from supervise.config import Options
from supervise.model.decision import EndKind
from supervise.platforms.requeue import RequeueReason, nodes_to_exclude, obstacle, reason_to_requeue, seconds_until_stop
from supervise.platforms.scontrol import JobState, SlurmError, read_job_state

RUNNING = JobState("RUNNING", seconds_left=100)
CANCELLED = JobState("COMPLETING")
TIMED_OUT = JobState("COMPLETING", timed_out=True)
PREEMPTED = RUNNING._replace(preempted=True)


@pytest.mark.parametrize(
    ("kind", "exit_code", "state", "told", "why"),
    [
        (EndKind.EXPIRING, 75, RUNNING, False, RequeueReason.TIME_LIMIT),
        (EndKind.EXPIRING, 75, JobState("RUNNING"), False, RequeueReason.WARNING),
        (EndKind.FINISHED, 0, RUNNING, True, RequeueReason.TIME_LIMIT),
        (EndKind.SIGNALLED, 143, TIMED_OUT, False, RequeueReason.TIME_LIMIT),
        (EndKind.SIGNALLED, 143, PREEMPTED, False, RequeueReason.PREEMPTION),
        (EndKind.NODE_LOST, 75, RUNNING, False, RequeueReason.FAULT),
        (EndKind.CRASHED, 75, RUNNING, True, RequeueReason.FAULT),
        (EndKind.FINISHED, 0, TIMED_OUT, False, None),
        (EndKind.REFUSED, 125, PREEMPTED, True, None),
        (EndKind.CRASHED, 1, RUNNING, False, None),
        (EndKind.HUNG, 124, RUNNING, False, None),
        (EndKind.SIGNALLED, 143, RUNNING, True, None),
    ],
)
def test_reason_to_requeue(kind, exit_code, state, told, why):
    assert reason_to_requeue(kind, exit_code, state, told) is why


@pytest.mark.parametrize("kind", EndKind)
def test_nothing_requeues_a_cancelled_job(kind):
    for state in (CANCELLED, JobState("CANCELLED"), CANCELLED._replace(preempted=True)):
        assert {reason_to_requeue(kind, code, state, told) for code in (0, 75, 143) for told in (False, True)} == {None}


def test_obstacles_say_what_to_change():
    resumes = Options(checkpoint_dir="c")
    assert obstacle(RUNNING._replace(requeues=4), resumes, False) is None
    assert "--max-requeues is 5" in obstacle(RUNNING._replace(requeues=5), resumes, False)
    assert "--max-requeues is 0" in obstacle(RUNNING, Options(max_requeues=0), True)
    assert "sbatch --requeue" in obstacle(RUNNING._replace(requeueable=False), resumes, True)
    assert "step 0" in obstacle(RUNNING, Options(), False)
    assert obstacle(RUNNING, Options(), True) is obstacle(RUNNING, Options(max_requeues=1), False) is None


@pytest.mark.parametrize(
    ("left", "told", "wait"), [(200, True, 170), (200, False, 170), (40, True, 20), (-3, True, 0), (None, False, 0)]
)
def test_the_stop_leaves_time_to_requeue(left, told, wait):
    assert seconds_until_stop(left, 15, told) == wait


def test_a_node_is_excluded_only_if_the_job_can_do_without_it():
    partition = {"n1": "host-a", "n2": "host-b.site", "n3": "n3"}
    assert nodes_to_exclude(["host-b"], partition, [], [], 2) == ["n2"]
    assert nodes_to_exclude(["n3.site"], partition, [], [], 2) == ["n3"]
    assert nodes_to_exclude(["host-b"], partition, ["n1"], [], 2) == []
    assert nodes_to_exclude(["host-b"], partition, [], ["n2"], 2) == []
    assert nodes_to_exclude(["a-container"], partition, [], [], 2) == []


def test_a_jobs_own_text_is_not_read_as_its_state():
    shown = """JobId=1 JobName=x JobState=RUNNING Requeue=0
   JobState=COMPLETING Reason=None Dependency=(null)
   Requeue=1 Restarts=2 BatchFlag=1
   StartTime=900 EndTime=1060 Deadline=N/A
   PreemptEligibleTime=900 PreemptTime=None
   Partition=p AllocNode:Sid=login:0
   ReqNodeList=(null) ExcNodeList=n[3-4]
   NumNodes=2-2 NumCPUs=32
   Comment=Reason=TimeLimit Restarts=0
"""
    expected = JobState("COMPLETING", requeues=2, seconds_left=60, nodes=2, partition="p", excluded="n[3-4]")
    assert read_job_state(shown, now=1000) == expected
    with pytest.raises(SlurmError):
        read_job_state("", now=0)
