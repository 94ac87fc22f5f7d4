from supervise.diagnose.activity import read_activity
from supervise.model.evidence import ProcessRef, Stacks
from supervise.model.stacks import Frame, Thread
from supervise.model.verdict import Citation


def test_a_thread_that_sentry_has_wrapped_is_still_read():
    main = Thread((Frame("join", "/lib/python3.11/threading.py", 1), Frame("main", "/job/train.py", 9)), "MainThread")
    frames = (
        Frame("all_reduce", "/env/site-packages/torch/distributed/distributed_c10d.py", 1),
        Frame("train", "/job/train.py", 5),
        Frame("run", "/env/site-packages/sentry_sdk/integrations/threading.py", 1),
    )
    activity = read_activity(Stacks(ProcessRef(0), Citation("a", 1, ""), (main, Thread(frames, "trainer"))))
    assert (activity.operation, activity.where) == ("all_reduce", "train.py:5 in train")
