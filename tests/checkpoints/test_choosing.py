import os
import random

import pytest

from supervise.checkpoints import discovery, survey
from supervise.checkpoints.listing import choose_here
from supervise.errors import SuperviseError
from tests.checkpoints import saves
from tests.checkpoints.saves import age, chosen, cut, put, states, torch_file


def choice_in(root):
    return choose_here(str(root), None)


@pytest.mark.parametrize(
    "name", ["step-{step}.pt", "slot_{slot}.pt", "loss=0.{slot}.pt", "v{slot}/last.pt", "step-{slot}.pt"]
)
def test_the_step_inside_decides_whatever_names_and_times_say(tmp_path, name):
    shuffled = random.Random(1)
    slots = shuffled.sample(range(10, 30), 20)
    for step, slot in zip(range(50, 1050, 50), slots, strict=True):
        age(torch_file(tmp_path / name.format(step=step, slot=slot), step=step), shuffled.randrange(1000))
    assert choice_in(tmp_path).chosen.step == 1000


def test_steps_that_begin_again_in_each_epoch(tmp_path):
    for epoch, step in ((1, 100), (1, 900), (2, 100)):
        torch_file(tmp_path / f"epoch_{epoch}_step_{step}.pt")
    assert chosen(tmp_path) == "epoch_2_step_100.pt"


def test_numbers_of_different_kinds_are_ordered_by_time(tmp_path):
    age(saves.accelerate(tmp_path / "step_500"), 30)
    age(saves.accelerate(tmp_path / "epoch_1"), 20)
    assert chosen(tmp_path) == "epoch_1"
    saves.accelerate(tmp_path / "step_1000")
    assert chosen(tmp_path) == "step_1000"


def test_only_the_newest_few_are_read_unless_they_are_all_torn(tmp_path, monkeypatch):
    paths = [torch_file(tmp_path / f"step-{step}.pt", step=step) for step in range(1, 101)]
    age(paths[-1], -1)
    read, read_contents = [], survey.read_contents
    monkeypatch.setattr(survey, "read_contents", lambda *given: read.append(given) or read_contents(*given))
    assert (chosen(tmp_path), len(read)) == ("step-100.pt", survey.SHORTLIST)
    for path in paths[90:]:
        cut(path)
    assert (chosen(tmp_path), len(choice_in(tmp_path).to_set_aside)) == ("step-90.pt", 10)


def test_names_that_tell_nothing_do_not_make_it_read_every_file(tmp_path, monkeypatch):
    for step in range(100, 0, -1):
        torch_file(tmp_path / f"loss=0.{step * 37 % 101}.pt", optimizer={"step": saves.Storage()}, step=step * 1000)
    read, read_contents = [], survey.read_contents
    monkeypatch.setattr(survey, "read_contents", lambda *given: read.append(given) or read_contents(*given))
    assert choice_in(tmp_path).chosen.step == 100_000
    assert len(read) <= survey.SHORTLIST + 1


def test_a_wrong_guess_at_the_steps_makes_it_read_them_all(tmp_path):
    for step in range(1, 10):
        torch_file(tmp_path / f"loss=0.{step}.pt", scheduler={"step": 100 - step}, step=step)
    assert choice_in(tmp_path).chosen.step == 9


def test_only_torn_saves_newer_than_the_choice_are_moved(tmp_path):
    cut(saves.trainer(tmp_path, 5) / "optimizer.pt")
    saves.trainer(tmp_path, 10)
    cut(saves.trainer(tmp_path, 15) / "optimizer.pt")
    saves.trainer(tmp_path, 20, model_only=True)
    put(tmp_path / "checkpoint-25" / "state.msgpack")
    choice = choice_in(tmp_path)
    assert (choice.chosen.path, choice.to_set_aside) == ("checkpoint-10", ("checkpoint-15",))
    assert {passed.path for passed in choice.passed_over} == {"checkpoint-15", "checkpoint-20", "checkpoint-25"}


@pytest.mark.parametrize("name", ["step-10", "checkpoint-10"])
def test_a_first_save_that_made_only_its_folder_is_given_up(tmp_path, name):
    os.mkdir(tmp_path / name)
    choice = choice_in(tmp_path)
    assert (choice.chosen, choice.to_set_aside, choice.refusal) == (None, (name,), None)


@pytest.mark.parametrize(
    "make",
    [
        lambda root: [cut(torch_file(root / f"step-{step}.pt")) for step in (10, 20)],
        lambda root: cut(torch_file(root / "step-10.pt")),
        lambda root: put(root / "ckpt.pt", b""),
        lambda root: [torch_file(root / "ema.pt", step=9), cut(torch_file(root / "ckpt.pt", **saves.OPTIMIZER))],
        lambda root: saves.trainer(root, 5, model_only=True),
        lambda root: put(root / "checkpoint-5" / "state.msgpack"),
        lambda root: put(root / "checkpoint.pt", b"\x80\x02a bare pickle"),
        lambda root: cut(next(saves.deepspeed(root, 5).iterdir())),
        lambda root: (saves.dcp(root) / ".metadata").unlink(),
        lambda root: (root / "step-5.pt").symlink_to("/unmounted/step-5.pt"),
        lambda root: [torch_file(root / "step-4.pt"), (root / "step-5.pt").symlink_to("/unmounted/step-5.pt")],
        lambda root: [put(root / "best_model.pt", saves.torch_bytes(saves.tensors())), put(root / "step-5" / "a.npz")],
    ],
)
def test_anything_else_without_a_complete_one_is_refused(tmp_path, make):
    make(tmp_path)
    choice = choice_in(tmp_path)
    assert choice.refusal
    assert (choice.chosen, choice.to_set_aside) == (None, ())


def test_bare_weights_are_chosen_only_if_the_job_saves_nothing_fuller(tmp_path):
    put(tmp_path / "ema_step_30.pt", saves.torch_bytes(saves.tensors()))
    assert chosen(tmp_path) == "ema_step_30.pt"
    saves.safetensors_file(tmp_path / "step-25.safetensors")
    assert chosen(tmp_path) == "step-25.safetensors"
    torch_file(tmp_path / "step-20.pt", step=20)
    assert chosen(tmp_path) == "step-20.pt"


@pytest.mark.parametrize(
    ("name", "state"),
    [
        ("ema.pt", {}),
        ("ema/step-900.pt", {}),
        ("swa_model_900.pt", {}),
        ("export.pt", {}),
        ("pretrained.pt", saves.OPTIMIZER),
        ("gpt2_124m.pt", saves.OPTIMIZER),
    ],
)
def test_an_average_or_a_start_file_at_a_later_step_is_never_preferred(tmp_path, name, state):
    age(torch_file(tmp_path / name, step=900, **state), 60 if state else -60)
    torch_file(tmp_path / "ckpt.pt", step=20, **saves.OPTIMIZER)
    assert chosen(tmp_path) == "ckpt.pt"


def test_pretrained_weights_alone_are_no_checkpoint(tmp_path):
    torch_file(tmp_path / "pretrained_model.pt")
    assert (choice_in(tmp_path).chosen, choice_in(tmp_path).refusal) == (None, None)


def test_later_results_and_scraps_are_not_preferred_to_a_checkpoint(tmp_path):
    age(torch_file(tmp_path / "sft_ep3" / "checkpoints" / "step-20.pt", step=20), 5)
    put(tmp_path / "sft_ep3" / "notes.bin")
    for name in ("eval_step_25.pt", "stats.pt", "final_results.pt", "rng_state.pt"):
        put(tmp_path / name, saves.torch_bytes({"step": 25, "values": saves.Storage()}))
    torch_file(tmp_path / "best.pt", step=23)
    assert chosen(tmp_path) == "sft_ep3/checkpoints/step-20.pt"


def test_a_torn_file_still_tells_its_step_and_its_kind(tmp_path):
    put(tmp_path / "model_1.pt", saves.torch_bytes(saves.tensors()))
    put(tmp_path / "best.pt", saves.torch_bytes(saves.tensors(), storages=1))
    assert chosen(tmp_path) == "model_1.pt"
    age(torch_file(tmp_path / "a.pt", step=5), -5)
    put(tmp_path / "b.pt", saves.torch_bytes({"model": saves.tensors(), "step": 6})[:-30])
    assert [(passed.path, passed.step) for passed in choice_in(tmp_path).passed_over] == [("b.pt", 6)]


def test_a_file_for_each_rank_makes_one_save(tmp_path):
    paths = {(step, rank): torch_file(tmp_path / f"step{step}_rank{rank}.pt") for step in (1, 2) for rank in range(5)}
    assert chosen(tmp_path) == "step2_rank0.pt"
    cut(paths[2, 3])
    assert (chosen(tmp_path), len(choice_in(tmp_path).to_set_aside)) == ("step1_rank0.pt", 5)
    paths[2, 3].unlink()
    assert (chosen(tmp_path), len(choice_in(tmp_path).to_set_aside)) == ("step1_rank0.pt", 4)


def test_weights_without_their_optimizer_file_are_torn(tmp_path):
    for step in (10, 20):
        put(tmp_path / f"model_{step}.pt", saves.torch_bytes(saves.tensors()))
    put(tmp_path / "optim_10.pt", saves.torch_bytes({"state": {}, "param_groups": []}))
    assert chosen(tmp_path) == "model_10.pt"


def test_a_folder_around_one_file_lends_it_its_step(tmp_path):
    torch_file(tmp_path / "step_9" / "state.pt")
    cut(torch_file(tmp_path / "step_10" / "state.pt"))
    assert (chosen(tmp_path), choice_in(tmp_path).chosen.step) == ("step_9/state.pt", 9)


def test_a_numbered_folder_of_numbered_saves_is_no_save_itself(tmp_path):
    for step in (500, 1000):
        torch_file(tmp_path / "checkpoints_2026" / f"model_{step}.pt")
    assert chosen(tmp_path) == "checkpoints_2026/model_1000.pt"


def test_links_are_followed_once_and_aliases_are_no_checkpoints(tmp_path):
    root = tmp_path / "out"
    torch_file(root / "step-1.pt")
    torch_file(tmp_path / "scratch" / "step-2.pt")
    for name, target in {
        "last.pt": "step-1.pt",
        "gone.pt": "step-0.pt",
        "loop": ".",
        "up": "..",
        "big": "../scratch",
    }.items():
        (root / name).symlink_to(target)
    (tmp_path / "scratch" / "back").symlink_to(root)
    assert list(states(root)) == ["big/step-2.pt", "step-1.pt"]


def test_a_checkpoint_made_of_links_is_read_through_them(tmp_path):
    folder = saves.trainer(tmp_path, 5, ranks=1)
    for path in list(folder.iterdir()):
        path.symlink_to(path.rename(put(tmp_path / "blobs" / str(hash(path)))))
    assert chosen(tmp_path) == "checkpoint-5"


def test_a_directory_that_is_itself_a_checkpoint(tmp_path):
    saves.accelerate(tmp_path)
    assert chosen(tmp_path) == "."
    saves.accelerate(tmp_path / "step_5")
    assert chosen(tmp_path) == "step_5"


def test_a_directory_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(discovery, "MAX_ENTRIES", 3)
    for name in "abcd":
        os.mkdir(tmp_path / name)
    with pytest.raises(SuperviseError, match="holds over 3 files"):
        chosen(tmp_path)
