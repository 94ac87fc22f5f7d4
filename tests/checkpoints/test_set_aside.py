import itertools
import os
import shutil
import signal
import sys
import threading

import pytest

from supervise.checkpoints.listing import choose_here
from supervise.checkpoints.set_aside import set_aside
from tests.checkpoints import saves
from tests.checkpoints.saves import chosen, cut, every_file, put, states


def clear(root, batch="batch"):
    return set_aside(str(root), choose_here(str(root), None), batch)


def torn_deepspeed(root):
    saves.deepspeed(root, 10)
    for step in (20, 30):
        cut(next(saves.deepspeed(root, step).iterdir()))


def test_nothing_is_left_in_the_folder_that_frameworks_scan(tmp_path):
    folder = tmp_path / "checkpoints"
    for root in (folder, tmp_path):
        saves.accelerate(folder / "checkpoint_0")
        cut(saves.accelerate(folder / "checkpoint_1") / "optimizer.bin")
        before = sorted(every_file(tmp_path).values())
        assert len(clear(root)) == 1
        assert os.listdir(folder) == ["checkpoint_0"]
        assert list(states(tmp_path)) == ["checkpoints/checkpoint_0"]
        assert sorted(every_file(tmp_path).values()) == before


def test_a_recursive_search_does_not_find_a_file_that_was_set_aside(tmp_path):
    saves.torch_file(tmp_path / "run" / "step-1.pt")
    cut(saves.torch_file(tmp_path / "run" / "step-2.pt"))
    assert clear(tmp_path) == {"run/step-2.pt": str(tmp_path / ".set-aside/batch/run/step-2.pt.torn")}
    assert [path.name for path in tmp_path.rglob("*.pt")] == ["step-1.pt"]


def test_it_stays_inside_when_nothing_can_be_made_beside_the_directory(tmp_path):
    put(tmp_path / ".out.set-aside")
    saves.torch_file(tmp_path / "out" / "step-1.pt")
    cut(saves.torch_file(tmp_path / "out" / "step-2.pt"))
    assert clear(tmp_path / "out") == {"step-2.pt": str(tmp_path / "out/.set-aside/batch/step-2.pt.torn")}


def test_with_nowhere_to_go_it_is_an_error_and_stays(tmp_path):
    put(tmp_path / ".checkpoints.set-aside")
    saves.accelerate(tmp_path / "checkpoints" / "checkpoint_0")
    torn = cut(saves.accelerate(tmp_path / "checkpoints" / "checkpoint_1") / "optimizer.bin")
    with pytest.raises(OSError, match="no folder"):
        clear(tmp_path / "checkpoints")
    assert torn.exists()


def test_megatrons_pointers_are_mended_and_kept(tmp_path):
    root = tmp_path / "out"
    saves.megatron(root, 10)
    cut(saves.megatron(root, 20) / "__1_0.distcp")
    put(root / "latest_train_state.pt", b"twenty")
    clear(root)
    assert sorted(os.listdir(root)) == ["iter_0000010", "latest_checkpointed_iteration.txt"]
    assert (root / "latest_checkpointed_iteration.txt").read_text() == "10"
    assert {b"20", b"twenty"} <= set(every_file(tmp_path / ".out.set-aside").values())


def test_a_scripts_own_pointers_follow(tmp_path):
    root = tmp_path / "out"
    saves.torch_file(root / "step-1.pt")
    cut(saves.torch_file(root / "step-2.pt"))
    (root / "last.pt").symlink_to("step-2.pt")
    put(root / "latest.txt", "out/step-2.pt\n")
    clear(root)
    assert (os.readlink(root / "last.pt"), (root / "latest.txt").read_text()) == ("step-1.pt", "out/step-1.pt")
    kept = tmp_path / ".out.set-aside" / "batch"
    assert [os.readlink(link) for link in kept.glob("last.pt.*")] == ["step-2.pt"]


def test_of_a_torn_link_only_the_link_is_moved(tmp_path):
    target = cut(saves.torch_file(tmp_path / "elsewhere" / "step-2.pt"))
    saves.torch_file(tmp_path / "out" / "step-1.pt")
    (tmp_path / "out" / "step-2.pt").symlink_to(target)
    assert list(clear(tmp_path / "out")) == ["step-2.pt"]
    assert target.exists()


def clear_until_killed(root, changes_allowed):
    """In a child, which is killed just before it changes the filesystem once too often."""
    if pid := os.fork():
        return os.waitpid(pid, 0)[1]
    changes = itertools.count()

    def audit(event, arguments):
        changing = event in ("os.rename", "os.mkdir", "os.chmod", "os.utime") or event == "open" and arguments[1] == "w"
        if changing and next(changes) == changes_allowed:
            os.kill(os.getpid(), signal.SIGKILL)

    try:
        sys.addaudithook(audit)
        clear(root, "killed")
    finally:
        os._exit(0)


def test_a_kill_at_any_point_leaves_what_the_next_start_finishes(tmp_path):
    for changes in itertools.count():
        root = tmp_path / str(changes) / "out"
        torn_deepspeed(root)
        before = list(every_file(root).values())
        status = clear_until_killed(root, changes)
        assert chosen(root) == "global_step10"
        clear(root)
        assert (sorted(os.listdir(root)), (root / "latest").read_text()) == (
            ["global_step10", "latest"],
            "global_step10",
        )
        after = list(every_file(root.parent).values())
        assert all(after.count(data) >= before.count(data) for data in before)
        if status == 0:
            break
    assert changes > 5


def test_nodes_that_share_a_filesystem_may_all_do_it_at_once(tmp_path):
    for _ in range(10):
        shutil.rmtree(tmp_path)
        torn_deepspeed(root := tmp_path / "out")
        choice, together, moved = choose_here(str(root), None), threading.Barrier(4), []

        def node(choice=choice, together=together, moved=moved, root=root):
            together.wait()
            moved.append(set_aside(str(root), choice, "batch"))

        nodes = [threading.Thread(target=node) for _ in range(4)]
        for step in (threading.Thread.start, threading.Thread.join):
            list(map(step, nodes))
        assert (len(moved), sum(map(len, moved))) == (4, 2)
        assert states(root) == {"global_step10": "complete"}
        assert b"global_step30" in every_file(tmp_path).values()
