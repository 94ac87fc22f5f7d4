import io
import random

import pytest
import rich.console
import rich.progress
import tqdm

from supervise.observe.output import TAIL_BYTES, OutputWatch


def watch(*pieces, pattern=None):
    output = OutputWatch(pattern)
    for piece in pieces:
        output.feed(0, piece.encode())
    return output


STEP_LINES = [
    "step {n}\n",
    "Step: {n} | loss 0.5\n",
    "attempt 1, step {n}, waiting for data 0.1s\n",
    "2026-01-02 03:04:05 INFO global_step={n}, lr=3e-4\n",
    "{{'loss': 0.5, 'step': {n}}}\n",
    " [2026-01-02 03:04:05] iteration {n:8d}/  500000 | samples: 4096 | elapsed time per iteration (ms): 12.5\n",
    "[titan] 2026-01-02 03:04:05,678 - root - INFO - \x1b[31mstep: {n:2}  \x1b[32mloss:  8.1\x1b[39m\n",
    "iter {n}: loss 2.1, time 33.10ms\n",
    "\r 12%|█▏        | {n}/100 [00:03<00:25,  3.40it/s]",
    "\rEpoch 3:  12%|█▏        | {n}/100 [00:03<00:25,  3.40it/s, v_num=0]",
    "\r\x1b[2KEpoch 0/9 \x1b[35m━━━╸\x1b[0m━━━━━━ {n}/100 0:00:03 • 0:00:25 3.40it/s",
]


@pytest.mark.parametrize("line", STEP_LINES)
def test_steps_advance_and_repeats_do_not(line):
    output = watch(*(line.format(n=n) for n in (11, 12, 12, 12, 13)))
    assert (output.step, output.advances) == (13, 2)


@pytest.mark.parametrize(
    "line",
    [
        "{{'loss': '2.5', 'grad_norm': '1.2', 'epoch': '0.{n}'}}\n",
        "Epoch: [3][ {n}/500] Time 0.3\n",
        "Train Epoch: 1 [{n}/60000 (1%)]\n",
        "\rmodel.safetensors:  3%|▎  | {n}.5M/4.98G [00:03<01:25, 45.1MB/s]",
        "\rMap: {n} examples [00:03, 900.00 examples/s]",
        "[{n}/40] c++ -c fused.cpp\n",
    ],
)
def test_other_counters_are_progress_but_no_step(line):
    output = watch(*(line.format(n=n) for n in (11, 12, 13)))
    assert (output.step, output.advances) == (None, 2)


@pytest.mark.parametrize(
    "line",
    [
        "host:1:2 [0] NCCL INFO connect failed, retrying ({n}/34) after sleep\n",
        "uploader: attempt {n} for step 20 failed\n",
        "polling, iteration {n} [{n}/99]\n",
        "heartbeat {n}\n",
        "2026-01-02 03:04:{n} queue is empty\n",
        "nothing to do for {n}s\n",
        "\r 12%|█▏        | 12/100 [00:{n}<00:25,  3.40it/s]",
    ],
)
def test_chatter_is_neither_progress_nor_new_output(line):
    output = watch(line.format(n=10))
    before = output.new_lines
    for n in range(11, 30):
        output.feed(0, line.format(n=n).encode())
    assert (output.advances, output.new_lines) == (0, before)


def test_two_lines_that_repeat_different_steps_are_no_progress():
    output = watch("step 20\n", *["last saved at step 10\n", "training is at step 20\n"] * 5)
    assert output.advances == 0


@pytest.mark.parametrize(
    "lines",
    ["still at step 15, last saved at step 10\n", "[rank 0] alive at step 19\n[rank 1] alive at step 20\n"],
)
def test_steps_that_repeat_by_turns_are_no_progress(lines):
    assert watch(*[lines] * 9).advances == watch(lines).advances


def test_counters_of_failures_and_of_seconds_are_no_progress():
    assert watch(*(f"upload failed [{n}/99]\nping epoch: 17900000{n}\n" for n in range(10, 20))).advances == 0


@pytest.mark.parametrize(
    "line",
    [
        "Epoch 1, batch {n}/100\n",
        "\rFine-tuning:  12%|█▏  | {n}/100 [00:03<00:25,  3.40it/s]",
        "it {n} loss 0.{n}\n",
        "train_inner | num_updates={n}\n",
        '{{"a": "' + "x" * 900 + '", "loss_scale": 1, "step": {n}, "b": "' + "x" * 900 + '"}}\n',
    ],
)
def test_a_training_loop_is_known_by_its_words(line):
    assert not watch(line.format(n=11)).training
    assert watch(line.format(n=11), line.format(n=12)).training


def test_settings_are_not_steps():
    assert (
        watch("max_steps=500 save_steps=10 step_time: 12 time/step 3 step 0.53s checkpoints/step-10.pt\n").step is None
    )


def test_real_bars():
    plain, fancy = io.StringIO(), io.StringIO()
    for _ in tqdm.trange(5, file=plain, mininterval=0):
        pass
    with rich.progress.Progress(
        console=rich.console.Console(file=fancy, force_terminal=True), auto_refresh=False
    ) as bar:
        task = bar.add_task("train", total=5)
        for _ in range(5):
            bar.update(task, advance=1, refresh=True)
    assert (watch(plain.getvalue()).step, watch(plain.getvalue()).advances) == (5, 5)
    assert watch(fancy.getvalue()).advances == 5


@pytest.mark.parametrize("seed", range(20))
def test_where_the_stream_is_cut_changes_nothing(seed):
    rng, data = random.Random(seed), "".join(f"step {n} loss 1.5\n" for n in range(995, 1010)).encode()
    output, cuts = OutputWatch(None), sorted(rng.sample(range(len(data)), 40))
    for start, end in zip([0, *cuts], [*cuts, len(data)], strict=True):
        output.feed(0, data[start:end])
    assert [step_count.count for step_count in output.take_step_counts()] == list(range(995, 1010))


def test_a_flood_still_shows_its_first_and_last_step_and_keeps_a_bounded_tail():
    output = watch("step 1\n" + "9" * 3_000_000 + "\nstep 2\n")
    assert [step_count.count for step_count in output.take_step_counts()] == [1, 2]
    assert len(output.tails()[0].text) <= TAIL_BYTES


def test_steps_at_the_start_of_very_long_lines():
    assert watch(*(f"step {n} {'x' * 9000}\nstep {n + 1} {'x' * 9000}\n" for n in (1, 3, 5))).advances == 2


def test_the_users_pattern():
    assert watch("tick\n", "noise\n", "tick\n", pattern="tick").user_matches == 2
    assert watch("shard 1\n", "shard 1\n", "shard 2\n", pattern=r"shard (\d+)").user_matches == 2
