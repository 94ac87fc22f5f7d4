from supervise.model.capture import Process, Role
from supervise.observe.identity import ProcessInfo
from supervise.observe.roles import assign_roles

SPAWNED = "python -c from_multiprocessing --multiprocessing-fork"


def found(pid, parent, command, joined_as=None, communicates=False, name="python", **environment):
    process = Process(pid, pid, parent, name, command=tuple(command.split()), environment=environment)
    return ProcessInfo(process, command.startswith("python"), joined_as, communicates)


def roles(*processes, settled=()):
    result = assign_roles(processes, {process.pid: process for process in settled})
    return {p.pid: p.rank if p.role is Role.RANK else p.role.value for p in result.processes}


def test_wrappers_workers_and_telemetry_show_a_rank_too():
    zero = {"RANK": "0", "LOCAL_RANK": "0"}
    assert roles(
        found(1, 0, "python /bin/torchrun train.py", RANK="0"),
        found(2, 1, "bash wrap.sh", **zero),
        found(3, 2, "python -u train.py", **zero),
        found(4, 3, "python -u train.py", name="pt_data_worker", **zero),
        found(5, 3, "/env/wandb-core", **zero),
        found(6, 1, "python -u train.py", RANK="1", LOCAL_RANK="1"),
    ) == {1: "launcher", 2: "launcher", 3: 0, 4: "worker", 5: "telemetry", 6: 1}


def test_a_python_wrapper_yields_to_the_child_that_joins():
    assert roles(found(1, 0, "python wrap.py", RANK="3"), found(2, 1, "python train.py", 3, RANK="3")) == {
        1: "launcher",
        2: 3,
    }


def test_a_script_above_a_launcher_is_no_rank_whatever_the_pod_says():
    assert roles(found(1, 0, "python submit.py", RANK="0"), found(2, 1, "python -m torch.distributed.run x")) == {
        1: "launcher",
        2: "launcher",
    }


def test_lightnings_first_process_is_a_rank_and_the_parent_of_the_others():
    second = found(2, 1, "python train.py", LOCAL_RANK="1", NODE_RANK="2")
    assert roles(found(1, 0, "python train.py"), second) == {1: 4, 2: 5}


def test_spawned_ranks_are_numbered_by_the_probe_or_else_by_a_guess():
    parent = found(1, 0, "python train.py", SLURM_PROCID="0", SLURM_STEP_ID="0")
    assert roles(found(1, 0, "python train.py"), found(2, 1, SPAWNED, 1), found(3, 1, SPAWNED, 0)) == {
        1: "launcher",
        2: 1,
        3: 0,
    }
    unprobed = [parent, *(found(pid, 1, SPAWNED, communicates=True, **parent.process.environment) for pid in (2, 3))]
    assert roles(*unprobed) == {1: "launcher", 2: 0, 3: 1}
    assert assign_roles(unprobed, {}).guessed


def test_a_ranks_child_with_a_world_of_its_own_is_a_worker():
    saver = found(2, 1, SPAWNED, communicates=True, RANK="1")
    assert roles(found(1, 0, "python train.py", 1, True, RANK="1"), saver) == {1: 1, 2: "worker"}


def test_a_plain_program_is_one_rank():
    assert roles(found(1, 0, "bash run.sh"), found(2, 1, "python train.py")) == {1: "launcher", 2: 0}
    assert roles(found(1, 0, "sleep 9")) == roles(found(1, 0, "python wandb_sweep.py")) == {1: 0}
    assert roles(found(1, 0, "python train.py", SLURM_PROCID="7")) == {1: 0}


def test_a_side_script_and_what_telemetry_starts_are_not_the_job():
    assert roles(
        found(1, 0, "bash run.sh"),
        found(2, 1, "python monitor.py"),
        found(3, 1, "python train.py")._replace(worked_since=5.0),
        found(4, 1, "python /bin/tensorboard"),
        found(5, 4, "/env/server"),
    ) == {1: "launcher", 2: "other", 3: 0, 4: "telemetry", 5: "telemetry"}


def test_an_orphaned_worker_does_not_succeed_its_rank():
    orphan = found(4, 0, "python compile.py", RANK="0")
    assert roles(orphan, settled=[Process(4, 4, 0, "python", Role.WORKER, 0)]) == {4: "worker"}


def test_two_jobs_under_one_command_are_noticed():
    twins = [found(1, 0, "bash both.sh"), *(found(pid, 1, "python train.py", 0) for pid in (2, 3))]
    assert assign_roles(twins, {}).ambiguous
