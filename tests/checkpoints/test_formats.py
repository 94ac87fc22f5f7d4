import os
import shutil

import pytest

from supervise.checkpoints.listing import list_checkpoints
from tests.checkpoints import saves
from tests.checkpoints.saves import chosen, cut, put, states

LAYOUTS = {
    "trainer": saves.trainer,
    "trainer, one rank": lambda root, step: saves.trainer(root, step, ranks=1),
    "trainer, deepspeed": lambda root, step: saves.trainer(root, step, inside="deepspeed"),
    "trainer, fsdp": lambda root, step: saves.trainer(root, step, inside="fsdp"),
    "accelerate": lambda root, step: saves.accelerate(root / "checkpoints" / f"checkpoint_{step}"),
    "accelerate, own names": lambda root, step: saves.accelerate(root / f"step_{step}"),
    "deepspeed": saves.deepspeed,
    "deepspeed, stage 2": lambda root, step: saves.deepspeed(root, step, stage=2),
    "dcp": lambda root, step: saves.dcp(root / "checkpoint" / f"step-{step}"),
    "megatron": saves.megatron,
    "megatron, legacy": lambda root, step: saves.megatron(root, step, legacy=True),
}
# Loading does without these, or, for Megatron, the tracker alone vouches for them.
DISPENSABLE = ("config.json", "training_args.bin", "common.pt")


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_save_is_complete_only_with_every_file_whole(tmp_path, layout):
    older, newest = (LAYOUTS[layout](tmp_path, step) for step in (90, 100))
    listed = list_checkpoints(str(tmp_path), None)
    assert [(one.contents.step, one.contents.format, one.state) for one in listed] == [
        (step, layout.partition(",")[0], "complete") for step in (100, 90)
    ]
    for path, data in saves.every_file(newest).items():
        if "deepspeed" in layout and path.name == "model.safetensors":  # ZeRO-3 writes it only on request
            continue
        times = (path.stat().st_mtime,) * 2
        for harm in (os.unlink, cut, lambda path: os.truncate(path, 0)) if path.name not in DISPENSABLE else ():
            if path.name != "latest" or harm is os.unlink:
                harm(path)
                assert tmp_path / chosen(tmp_path) == older, path
                os.utime(put(path, data), times)
    assert tmp_path / chosen(tmp_path) == newest


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_folder_that_was_only_just_made_is_not_complete(tmp_path, layout):
    older, newest = (LAYOUTS[layout](tmp_path, step) for step in (90, 100))
    shutil.rmtree(newest)
    put(newest / ".tmpA1b2C3")
    assert states(tmp_path)[str(newest.relative_to(tmp_path))] in ("torn", "doubtful")
    assert tmp_path / chosen(tmp_path) == older


def test_trainer_knows_its_world_size_from_its_first_save(tmp_path):
    (saves.trainer(tmp_path, 5, ranks=4) / "rng_state_3.pth").unlink()
    assert [one.reason for one in list_checkpoints(str(tmp_path), None)] == ["rng_state_3.pth is missing"]


def test_trainer_on_fewer_ranks_than_before_is_complete(tmp_path):
    saves.trainer(tmp_path, 5, ranks=4)
    saves.trainer(tmp_path, 10, ranks=2)
    assert chosen(tmp_path) == "checkpoint-10"


def test_trainers_own_flag_of_an_unfinished_save(tmp_path):
    put(saves.trainer(tmp_path, 5) / "checkpoint-is-incomplete.txt")
    assert states(tmp_path) == {"checkpoint-5": "torn"}


def test_trainer_that_lost_its_optimizer_is_not_taken_for_weights_only(tmp_path):
    folder = saves.trainer(tmp_path, 5, ranks=1)
    for name in ("optimizer.pt", "scheduler.pt", "rng_state.pth"):
        (folder / name).unlink()
    assert states(tmp_path) == {"checkpoint-5": "torn"}


def test_saves_without_an_optimizer_on_purpose(tmp_path):
    saves.trainer(tmp_path, 5, model_only=True)
    saves.lightning(tmp_path / "step=9.ckpt", 9, optimizer=False)
    saves.safetensors_file(tmp_path / "export" / "checkpoint-7" / "model.safetensors")
    assert set(states(tmp_path).values()) == {"weights-only"}


@pytest.mark.parametrize("save", [saves.deepspeed, saves.megatron])
def test_whole_shards_count_only_once_the_pointer_names_them(tmp_path, save):
    older = save(tmp_path, 9)
    [pointer] = tmp_path.glob("latest*")
    text = pointer.read_text()
    newest = save(tmp_path, 10)
    pointer.write_text(text)
    assert states(tmp_path) == {newest.name: "doubtful", older.name: "complete"}
    pointer.write_text("")  # opened to be rewritten, which comes after the last shard
    assert chosen(tmp_path) == newest.name
    pointer.unlink()
    assert set(states(tmp_path).values()) == {"doubtful"}


def test_saving_over_an_old_checkpoint_and_being_cut_off_is_noticed(tmp_path):
    folders = {
        "__0_0.distcp": saves.dcp(tmp_path / "a" / "current"),
        "model.safetensors": saves.accelerate(tmp_path / "b" / "current"),
        "zero_pp_rank_0_mp_rank_00_model_states.pt": saves.deepspeed(tmp_path / "c", 5, tag="current"),
    }
    assert set(states(tmp_path).values()) == {"complete"}
    for name, folder in folders.items():
        saves.age(folder / name, -60)
    assert set(states(tmp_path).values()) == {"doubtful"}


def test_lightning_folders(tmp_path):
    saves.torch_file(saves.dcp(tmp_path / "last.ckpt") / "meta.pt", global_step=30)
    saves.dcp(tmp_path / "step=40.ckpt")
    saves.deepspeed(tmp_path / "step=20.ckpt", 20, tag="checkpoint")
    assert list(states(tmp_path).items()) == [
        ("step=40.ckpt", "torn"),
        ("last.ckpt", "complete"),
        ("step=20.ckpt", "complete"),
    ]


def test_a_layout_of_the_scripts_own_is_held_against_the_save_before_it(tmp_path):
    def save(step):
        saves.torch_file(tmp_path / f"step_{step}" / "model.pt")
        put(tmp_path / f"step_{step}" / "optimizer.pt", saves.torch_bytes(saves.OPTIMIZER["optimizer"]))
        return put(tmp_path / f"step_{step}" / "meta.json", "{}")

    put(save(100).with_name("eval_results.json"), "{}")
    assert states(tmp_path) == {"step_100": "complete"}
    meta = save(200)
    assert states(tmp_path)["step_200"] == "complete"
    assert states(cut(meta).parents[1])["step_200"] == "torn"
    meta.unlink()
    assert states(tmp_path)["step_200"] == "torn"
    put(save(200).with_name("replay.npz"), bytes(2 << 20))
    assert states(tmp_path)["step_200"] == "unknown"


def test_a_marker_vouches_for_a_layout_of_the_scripts_own(tmp_path):
    for step in (10, 20):
        saves.torch_file(tmp_path / f"step_{step}" / "model.pt")
    saves.torch_file(tmp_path / "step_10" / "optimizer.pt")
    put(tmp_path / "step_10" / "DONE", "")
    assert states(tmp_path) == {"step_20": "torn", "step_10": "unknown"}
    assert states(tmp_path, "DONE") == {"step_20": "torn", "step_10": "complete"}
    assert states(tmp_path, "MISSPELT")["step_10"] == "unknown"
    cut(tmp_path / "step_10" / "model.pt")
    assert states(tmp_path, "DONE")["step_10"] == "torn"


def test_foreign_files_among_known_checkpoints_stay_unknown(tmp_path):
    saves.trainer(tmp_path, 5)
    put(tmp_path / "checkpoint-9" / "state.msgpack")
    put(tmp_path / "ckpt_11.npz")
    assert states(tmp_path) == {"checkpoint-5": "complete", "checkpoint-9": "unknown", "ckpt_11.npz": "unknown"}


def test_what_else_lies_in_an_output_folder_is_no_checkpoint(tmp_path):
    put(tmp_path / "cache" / "shard_0001.pt", saves.torch_bytes([saves.Storage()]))
    put(tmp_path / "resnet50.pth", saves.torch_bytes(saves.tensors()))
    cut(put(tmp_path / "features.pt", saves.torch_bytes([saves.Storage()])))
    saves.safetensors_file(tmp_path / "final" / "model.safetensors")
    for name in ("train.bin", "meta.pkl", "epoch_3/sample.png", "1234/slurm.out", "step-5.pt.tmp", "._step-5.pt"):
        put(tmp_path / name)
    os.mkfifo(tmp_path / "step-9.pt")
    assert list(states(tmp_path).values()) == ["unrelated"] * 4
