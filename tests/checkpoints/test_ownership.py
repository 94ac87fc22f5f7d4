"""Which checkpoint is a job's own, from attempt to attempt. The tests stand in for the probe."""

import itertools
import os
from pathlib import Path

import pytest

from supervise import log
from supervise.checkpoints.ownership import home_of
from supervise.cluster.coordinator import SingleNode
from supervise.config import Options
from supervise.errors import SuperviseError
from supervise.model.decision import Ending, EndKind
from supervise.resume.resumer import Resumer
from tests.checkpoints import saves
from tests.checkpoints.saves import OPTIMIZER, age, cut, every_file, put

HUNG, FINISHED = Ending(EndKind.HUNG, 124), Ending(EndKind.FINISHED, 0)
OUT = Path("out")
clock, pids = itertools.count(), itertools.count(100)


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def later(path):
    """Each save is newer than the one before, however coarse the filesystem's clock."""
    age(path, -next(clock))
    return path


def save(path, step):
    return later(saves.torch_file(Path(path), step=step, **OPTIMIZER))


def trainer(folder, step):
    return later(saves.trainer(Path(folder), step))


class Run:
    def __init__(self, command="train", name="run", directory="out", **options):
        self.said, self.attempts = [], itertools.count()
        log.console = self.said.append
        options = Options(checkpoint_dir=directory, **options)
        self.resumer = Resumer(options, command.split(), SingleNode(options.policy))
        self.resumer.open_ledger(name)

    def start(self):
        self.handover, self.script = self.resumer.prepare(next(self.attempts)), next(pids)
        return self.handover.checkpoint and os.path.relpath(self.handover.checkpoint.path)

    def end(self, *saved, ending=HUNG, probed=True):
        self.resumer.end_attempt(ending, [{"saved": os.path.abspath(path)} for path in saved], probed)

    def restart(self, *saved, **how):
        self.end(*saved, **how)
        return self.start()

    def train(self, folder, says=None, **more):
        """What Trainer goes on from."""
        spelled = os.path.abspath(says) if says else says
        question = {
            "framework": "Trainer",
            "folders": [os.path.abspath(folder)],
            "script": self.script,
            "says": spelled,
        }
        self.answer = self.resumer.answer(question | more)
        return self.answer["checkpoint"] and os.path.relpath(self.answer["checkpoint"]) if self.answer else says


@pytest.mark.parametrize(
    ("path", "home"),
    [
        ("step-20.pt", ""),
        ("checkpoints/best/last.ckpt", ""),
        ("step_20/state.pt", ""),
        ("model_a/checkpoint-20", "model_a"),
        ("sft_ep3/checkpoints/step-20.pt", "sft_ep3"),
        ("4211/step-20.pt", "4211"),
        ("runs/2026-01-02_10-00-00/checkpoints/last.ckpt", "runs/2026-01-02_10-00-00"),
    ],
)
def test_the_folder_that_tells_jobs_apart(path, home):
    assert home_of(path) == home


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("train --output_dir out/b", "out/b/ckpt.pt"),
        ("train hydra.run.dir=./out/b/", "out/b/ckpt.pt"),
        ("train --name b", "out/b/ckpt.pt"),
        ("train --config b.yaml", "out/b/ckpt.pt"),
        ("train out/new", None),
        ("train --init-from out/a --save-dir out/new", None),
    ],
)
def test_a_first_start_goes_by_the_names_in_its_command(command, expected):
    put(Path("b.yaml"), "output: out/b")
    save("out/b/ckpt.pt", 10)
    save("out/a/ckpt.pt", 900)
    assert Run(command).start() == expected


@pytest.mark.parametrize(
    "others",
    [["out/a/ckpt.pt"], ["out/a/ckpt.pt", "out/b/ckpt.pt"], ["out/bert_step_10.pt", "out/llama_step_11.pt"]],
)
def test_where_no_name_tells_the_start_is_refused_with_the_candidates(others):
    for step, path in enumerate(others, 10):
        save(path, step)
    with pytest.raises(SuperviseError, match="Give --checkpoint-dir") as refused:
        Run().start()
    assert refused.value.exit_code == 125 and all(path[4:] in str(refused.value) for path in others)


def test_of_two_jobs_files_in_one_folder_the_command_picks_one():
    save("out/bert_step_10.pt", 10)
    save("out/llama_step_90.pt", 90)
    cut(save("out/llama_step_99.pt", 99))
    assert Run("train --model bert").start() == "out/bert_step_10.pt"
    assert len(os.listdir(OUT)) == 3


def test_another_jobs_save_in_progress_is_left_alone():
    trainer("out/theirs", 10)
    with cut(trainer("out/theirs", 20) / "optimizer.pt").open("ab"):
        before = every_file(OUT)
        run = Run("train --output_dir out/ours")
        assert (run.start(), run.train("out/ours"), run.restart()) == (None, None, None)
    assert every_file(OUT) == before


def test_a_restart_goes_on_from_where_the_run_saved_whatever_else_appears():
    run = Run()
    assert run.start() is None
    ours = save("out/2026-01-02_10-00/step-20.pt", 20)
    save("out/2026-01-02_10-01/step-90.pt", 90)
    assert run.restart(f"{ours}.tmp") == str(ours)
    newer = save("out/2026-01-02_11-00/step-30.pt", 30)
    assert run.restart(newer) == str(newer)
    assert Run().start() == str(newer)  # a requeue, in the same run directory


@pytest.mark.parametrize("neighbour", [False, True])
def test_without_the_probe_a_folder_named_for_the_launch_is_the_runs_if_no_other_was_made(neighbour):
    run = Run(no_probe=True)
    run.start()
    ours = save("out/2026-01-02_10-00/ckpt.pt", 20)
    if not neighbour:
        assert run.restart(probed=False) == str(ours)
        return
    Path("out/2026-01-02_10-01").mkdir()
    with pytest.raises(SuperviseError, match="nothing shows which"):
        run.restart(probed=False)


def test_without_the_probe_a_neighbours_new_folder_is_not_taken():
    save("out/a/ckpt.pt", 10)
    run = Run("train --name a", no_probe=True)
    run.start()
    save("out/b/ckpt.pt", 90)
    assert run.restart(probed=False) == "out/a/ckpt.pt"


@pytest.mark.parametrize(
    ("command", "own", "other"),
    [
        ("train --output_dir out/rank16", "rank16/ckpt.pt", "rank8/ckpt.pt"),
        ("train --output_dir out/epochs_50", "epochs_50/ckpt.pt", "epochs_100/ckpt.pt"),
        ("train --output_prefix out/run1", "run1/ckpt.pt", "run10/ckpt.pt"),
        ("train --output_dir out/cifar --name resnet", "cifar/resnet/ckpt.pt", "mnist/resnet/ckpt.pt"),
        ("train --seed 1", "ckpt_seed1.pt", "ckpt_seed2.pt"),
        ("train --seed 1", "ckpt_seed_1.pt", "ckpt_seed_2.pt"),
    ],
)
def test_a_run_of_a_sweep_begins_anew_and_then_keeps_to_its_own_saves(command, own, other):
    save(OUT / other, 900)
    run = Run(command)
    assert run.start() is None
    ours = save(OUT / own, 10)
    save(OUT / other, 950)
    assert run.restart(ours) == Run(command, name="next").start() == str(ours)


@pytest.mark.parametrize(
    ("command", "there"),
    [
        ("train t.py --name ablation", "out/baseline/ckpt.pt"),
        ("train t.py --model bert", "out/llama_step_90.pt"),
        ("train --name exp1 --results-dir out/results", "out/exp1/ckpt.pt"),
    ],
)
def test_a_checkpoint_that_the_command_casts_doubt_on_is_neither_taken_nor_trained_over(command, there):
    put(Path("t.py"), 'add("--out", default="out/baseline")\nadd("--model", choices=["bert", "llama"])')
    save(there, 90)
    with pytest.raises(SuperviseError, match="nothing shows which"):
        Run(command).start()


@pytest.mark.parametrize(
    ("command", "there"),
    [
        ("train --dropout 0.1 --num-workers 4 --out-channels 8", "checkpoints/ckpt.pt"),
        ("train t.py --model resnet50", "cifar_step_90.pt"),
        ("train --model resnet50 --seed 1", "resnet50_mnist_step_90.pt"),
    ],
)
def test_other_flags_do_not_hide_the_jobs_checkpoint(command, there):
    put(Path("t.py"), 'torch.save(state, f"cifar_step_{step}.pt")')
    save(there, 90)
    assert Run(command, directory=".").start() == there


def test_a_restart_keeps_to_the_files_that_the_run_saved():
    run = Run()
    run.start()
    ours = save("out/bert_step_10.pt", 10)
    save("out/llama_step_90.pt", 90)
    assert run.restart(ours) == str(ours)


def test_folders_that_are_numbered_by_the_step_are_one_jobs_saves():
    run = Run()
    run.start()
    saved = [save(f"out/model_{step}/state.pt", step) for step in (20, 40, 60, 80, 100)]
    assert run.restart(*saved) == Run(name="next").start() == "out/model_100/state.pt"


@pytest.mark.parametrize("harm", [cut, lambda path: save(path, 210)], ids=["torn", "of another step"])
def test_the_ranks_files_are_one_save_though_they_have_no_number(harm):
    files = [save(f"out/ckpt_rank{rank}.pt", 200) for rank in (0, 1)]
    whole, run = files[1].read_bytes(), Run()
    assert run.start() == "out/ckpt_rank0.pt"
    harm(files[1])
    assert (run.restart(), files[1].read_bytes()) == ("out/ckpt_rank0.pt", whole)
    run.end(ending=FINISHED)
    harm(files[0])
    with pytest.raises(SuperviseError, match="none of its 2 checkpoints is complete"):
        Run(name="next").start()


def test_predictions_saved_elsewhere_are_no_reason_to_refuse_a_restart():
    run = Run()
    run.start()
    predictions = put(Path("results/epoch_0_preds.pt"), saves.torch_bytes({"preds": saves.Storage()}))
    assert run.restart(predictions) is None and "WARNING" not in "".join(run.said)


def test_several_models_in_one_folder_are_never_given_each_others_weights():
    run = Run()
    run.start()
    assert run.train("out") is None
    trainer("out", 10)
    assert run.train("out", new_model=True) is None and "a second model" in run.said[-1]
    trainer("out", 20)
    for again, ending in ((run, HUNG), (None, FINISHED)):
        run.end(ending=ending)
        again = again or Run(name="next")
        again.start()
        with pytest.raises(SuperviseError, match="may be any one's"):
            again.train("out")


def test_a_torn_requeue_file_does_not_win():
    trainer("out", 10)
    requeue = str(cut(save("logs/hpc_ckpt_1.ckpt", 15)))
    run = Run()
    run.start()
    assert run.train("out", requeue) == "out/checkpoint-10"


def test_a_save_outside_the_directory_is_told_and_never_retrained_over():
    run = Run(directory="outt")
    run.start()
    with pytest.raises(SuperviseError, match="Give --checkpoint-dir .*/out"):
        run.restart(save("out/ckpt.pt", 20))
    assert "WARNING: the job saves in" in run.said[0]


def test_a_save_that_was_only_staged_elsewhere_draws_no_word():
    run = Run()
    run.start()
    save("out/ckpt.pt", 20)
    assert run.restart("scratch/ckpt.pt") == "out/ckpt.pt" and "WARNING" not in "".join(run.said)


@pytest.mark.parametrize("resume_arg", ["--resume {checkpoint}", None])
def test_a_path_in_the_command_wins_until_the_job_has_saved(resume_arg):
    save("out/step-10.pt", 10)
    save("out/step-90.pt", 90)
    run = Run("train --resume out/step-10.pt", resume_arg=resume_arg)
    assert (run.start(), run.restart(), run.handover.arguments) == (None, None, ())
    assert run.restart(save("out/step-20.pt", 20)) == "out/step-20.pt"


def test_trainer_gets_only_what_is_in_its_own_folder():
    trainer("out/a", 20)
    trainer("out/b", 5)
    trainer("out", 90)
    for folder, expected in (("out/a", "out/a/checkpoint-20"), ("out/b", "out/b/checkpoint-5"), ("out/c", None)):
        run = Run(f"train {folder[4:]}.cfg")
        run.start()
        assert run.train(folder) == expected
    assert "starting from scratch" in run.said[-1]
    assert run.train("out/d", says="out/checkpoint-90") is None  # it has passed SUPERVISE_CHECKPOINT on


@pytest.mark.parametrize("says", [False, "base/checkpoint-3"])
def test_the_scripts_word_wins_until_it_has_saved(says):
    trainer("base", 3)
    trainer("out", 90)
    run = Run()
    for _ in range(2):
        run.start()
        assert run.train("out", says) == says
        run.end()
    trainer("out", 10)
    assert (run.start(), run.train("out", says)) == ("out/checkpoint-10", "out/checkpoint-10")


def test_a_requeue_file_wins_while_it_is_the_newest():
    trainer("out", 10)
    requeue = str(save("logs/hpc_ckpt_1.ckpt", 15))
    run = Run()
    run.start()
    assert run.train("out", requeue) == requeue
    trainer("out", 20)
    run.restart()
    assert run.train("out", requeue) == "out/checkpoint-20"
    requeue = str(save("logs/hpc_ckpt_2.ckpt", 25))
    run.restart()
    assert run.train("out", requeue) == requeue


def test_a_torn_save_that_the_script_found_by_itself_is_passed_over():
    trainer("out/a", 10)
    cut(trainer("out/a", 20) / "optimizer.pt")
    run = Run()
    run.start()
    assert run.train("out/a", "out/a/checkpoint-20") == "out/a/checkpoint-10"


def test_each_stage_of_a_script_gets_its_own_once_and_every_rank_the_same():
    trainer("out/first", 100)
    trainer("out/second", 20)
    run = Run()
    run.start()
    for rank in (0, 1):
        given = [run.train(f"out/{stage}", rank=rank) for stage in ("first", "second", "second", "third")]
        assert given == ["out/first/checkpoint-100", "out/second/checkpoint-20", None, None]


def test_a_new_folder_for_each_launch_is_followed_within_a_run_and_not_beyond():
    trainer("out/version_0", 90)
    run = Run()
    run.start()
    assert run.train("out/version_1") is None
    trainer("out/version_1", 10)
    for version in (2, 3):
        run.restart()
        assert run.train(f"out/version_{version}") == "out/version_1/checkpoint-10"
    assert run.answer["saved_by_this_command"]
    run.end()

    again = Run(name="the next morning")
    again.start()
    with pytest.raises(SuperviseError, match="did not finish, and left .*version_1/checkpoint-10"):
        again.train("out/version_4")
    advised = Run(name="as advised", directory="out/version_1")
    advised.start()
    assert advised.train("out/version_4") == "out/version_1/checkpoint-10"

    run.end(ending=FINISHED)
    new = Run(name="a new experiment")
    new.start()
    assert new.train("out/version_5") is None


def test_a_folder_that_may_be_the_next_models_is_not_guessed_at():
    run = Run()
    run.start()
    run.train("out/fold0")
    trainer("out/fold0", 10)
    run.restart()
    with pytest.raises(SuperviseError, match="the same model, or the next"):
        run.train("out/fold1")


@pytest.mark.parametrize("killed", [False, True], ids=["at the attempt's end", "after the supervisor was killed"])
@pytest.mark.parametrize(("name", "harm"), [("step-900.pt", Path.unlink), ("ckpt.pt", cut)])
def test_the_given_checkpoint_is_put_back_if_the_job_destroys_it(name, harm, killed):
    whole = (given := save(OUT / name, 900)).read_bytes()
    run = Run()
    run.start()
    harm(given)
    assert (Run(name="next").start() if killed else run.restart()) == str(given)
    assert given.read_bytes() == whole


def test_the_given_checkpoint_is_let_go_once_a_newer_one_is_complete():
    given = save("out/step-900.pt", 900)
    run = Run()
    run.start()
    given.read_bytes()
    save("out/step-950.pt", 950)
    given.unlink()
    run.end(ending=FINISHED)
    assert [str(path) for path in Path().rglob("*")] == ["out", "out/step-950.pt"]


def test_a_job_that_loaded_its_checkpoint_and_counts_anew_keeps_its_saves_and_loses_nothing():
    whole = (given := save("out/ckpt.pt", 900)).read_bytes()
    run = Run()
    run.start()
    given.read_bytes()
    newer = save(given, 10).read_bytes()
    run.end(ending=FINISHED)
    assert given.read_bytes() == newer and Path(run.said[-1].rpartition(" ")[2][:-1]).read_bytes() == whole
