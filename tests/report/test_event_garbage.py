import gc

from supervise.parse.masking import learn_secrets
from supervise.rundir.events import event_renderer


def test_masking_and_rendering_leave_nothing_for_the_cycle_collector():
    learn_secrets({"A_TOKEN": "hunter2hunter2"})
    render = event_renderer()
    render("warning", 0.0, {})
    gc.collect()
    gc.disable()
    try:
        line = render("dump", 1.0, {"logs": [{"text": "step 1 hunter2hunter2"}]})
        garbage = gc.collect()
    finally:
        gc.enable()
    assert b"step 1 ***" in line
    assert garbage == 0
