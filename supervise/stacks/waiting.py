"""What a rank's Python stacks say about waiting. Cautious: a waiting rank's CPU is no sign of life."""

import re

from supervise.model.stacks import Frame, Snapshot, Thread

_POINT_TO_POINT = re.compile(
    r"(i?send|i?recv|batch_isend_irecv|(send|recv)_object_list|monitored_barrier|_wait_batch_p2p)$"
)
_COLLECTIVE = re.compile(
    r"_?(all_?reduce|all_?gather|all_to_all|reduce|broadcast|gather|scatter|barrier|wait_tensor"
    r"|sync_params|sync_module_states|verify_param_shape|distributed_broadcast)"
)
_RENDEZVOUS = re.compile(
    r"(init_process_group|new_group|_new_group_with_tag|_new_process_group_helper|split_group|_create_c10d_store"
    r"|_store_based_barrier|_\w+_rendezvous_handler|destroy_process_group)$"
)
_DISTRIBUTED_FILE = re.compile(
    r"torch/distributed/(distributed_c10d|rendezvous|utils|_functional_collectives|pipelining/schedules)\.py$"
    r"|torch/nn/parallel/distributed\.py$"
)
_DEVICE_FILES = ("torch/cuda/__init__.py", "torch/cuda/streams.py", "torch/accelerator/__init__.py")
_DEBUGGER_FILE = re.compile(r"(^|/)(pdb|bdb)\.py$|/(ipdb|pudb|remote_pdb|web_pdb)\b")
DRIVER_WAIT_CHANNEL = re.compile(r"^(?:nv|os_acquire|uvm|rm_)")
_DEBUGGER_PAUSES = frozenset(("interaction", "_cmdloop", "do_wait_suspend", "_do_wait_suspend"))
_TELEMETRY_FILE = re.compile(r"/(wandb|tensorboard|tensorboardX|mlflow|comet_ml|neptune|clearml|sentry_sdk)/")
# Threads that libraries keep, which never call a collective; and a pool's thread that has no task.
_SERVICE_THREAD = re.compile(
    r"(tqdm/_monitor|_utils/pin_memory|rich/live|multiprocessing/resource_sharer)\.py:|queues\.py:_feed$"
    r"|logging/handlers\.py:_monitor$|multiprocessing/pool\.py:_handle_(workers|tasks)$|subproc_pool\.py:_read_thread$"
)
_IDLE_POOL_THREAD = re.compile(r"futures/thread\.py:_worker$|multiprocessing/pool\.py:worker$")
_AWAITS_THREADS = re.compile(
    r"(futures/_base|multiprocessing/pool|(^|/)queue|asyncio/base_events)\.py:|threading\.py:(join|_shutdown)$"
)
_COMPILER_FILE = re.compile(r"/(torch/(_inductor|_dynamo)/(?!eval_frame|output_code|utils)|triton/compiler/)")


def _name(frame: Frame) -> str:
    return frame.function.rpartition(".")[2]


def _spell(frame: Frame) -> str:
    return f"{frame.file}:{_name(frame)}"


def is_probe_frame(frame: Frame) -> bool:
    """The loop of the probe's own thread."""
    return _name(frame) == "_run" and frame.file.endswith("supervise/probe/reporter.py")


def is_probe(thread: Thread) -> bool:
    return bool(thread.frames) and is_probe_frame(thread.frames[-1])


def is_telemetry(thread: Thread) -> bool:
    """By where the thread began, since the main thread passes through these libraries too."""
    entry = next((frame for frame in reversed(thread.frames) if not frame.file.endswith("threading.py")), None)
    return is_probe(thread) or (thread.name != "MainThread" and bool(entry and _TELEMETRY_FILE.search(entry.file)))


def training_threads(snapshot: Snapshot) -> list[Thread]:
    """The main thread, then the autograd threads: those that Python's threading did not start."""
    foreign = [
        thread
        for thread in snapshot
        if thread.frames and not thread.frames[-1].file.endswith("threading.py") and not is_probe(thread)
    ]
    main = [thread for thread in snapshot if thread.name == "MainThread" and thread.frames]
    main = main or sorted(foreign, key=lambda thread: thread.id)[:1]
    return main + [thread for thread in foreign if thread not in main]


def _distributed_calls(snapshot: Snapshot) -> list[str]:
    """Only innermost frames count: further out, a rank may be pickling an object or running a hook."""
    innermost = (thread.frames[0] for thread in training_threads(snapshot))
    return [_name(frame) for frame in innermost if _DISTRIBUTED_FILE.search(frame.file)]


def in_collective(snapshot: Snapshot) -> bool:
    return any(_COLLECTIVE.match(name) for name in _distributed_calls(snapshot))


def waits_for_peers(snapshot: Snapshot) -> bool:
    kinds = (_COLLECTIVE, _POINT_TO_POINT, _RENDEZVOUS)
    return any(kind.match(name) for name in _distributed_calls(snapshot) for kind in kinds)


def has_free_thread(snapshot: Snapshot) -> bool:
    """A thread beside those that train, which could still issue a collective: a save in the background, a timer."""
    training = training_threads(snapshot)
    training = training if in_backward(snapshot) else training[:1]
    return any(_is_free(thread) for thread in snapshot if thread.frames and thread not in training)


def _is_free(thread: Thread) -> bool:
    innermost = thread.frames[0]
    if _DISTRIBUTED_FILE.search(innermost.file) and _COLLECTIVE.match(_name(innermost)):
        return False
    serves = _IDLE_POOL_THREAD.search(_spell(innermost)) or any(map(_SERVICE_THREAD.search, map(_spell, thread.frames)))
    return not serves and not is_telemetry(thread)


def awaits_threads(snapshot: Snapshot) -> bool:
    main = training_threads(snapshot)[:1]
    return any(_AWAITS_THREADS.search(_spell(frame)) for thread in main for frame in thread.frames[:5])


def in_backward(snapshot: Snapshot) -> bool:
    """Inside the autograd engine, and not compiling there."""
    threads = training_threads(snapshot)
    if not threads or any(_COMPILER_FILE.search(thread.frames[0].file) for thread in threads):
        return False
    return bool(re.search(r"torch/autograd/(graph|__init__)\.py$", threads[0].frames[0].file))


def in_device_sync(snapshot: Snapshot) -> bool:
    innermost = (thread.frames[0] for thread in training_threads(snapshot))
    return any(_name(frame) == "synchronize" and frame.file.endswith(_DEVICE_FILES) for frame in innermost)


def in_graph_capture(snapshot: Snapshot) -> bool:
    files = (frame.file for thread in snapshot for frame in thread.frames)
    return any(file.endswith(("torch/cuda/graphs.py", "cudagraph_trees.py")) for file in files)


def in_debugger(snapshot: Snapshot) -> bool:
    frames = (frame for thread in snapshot for frame in thread.frames)
    return any(
        _name(frame) in _DEBUGGER_PAUSES
        and (_DEBUGGER_FILE.search(frame.file) or "pydevd" in frame.file)
        or _name(frame) == "wait_for_client"
        and "debugpy" in frame.file
        for frame in frames
    )


def same_place(before: Snapshot, after: Snapshot) -> bool:
    """The innermost line may differ a little: a loop that polls is one place."""
    old, new = training_threads(before), training_threads(after)
    return len(old) == len(new) > 0 and all(
        [frame.line for frame in one.frames[1:]] == [frame.line for frame in other.frames[1:]]
        and [frame.function for frame in one.frames] == [frame.function for frame in other.frames]
        and abs(one.frames[0].line - other.frames[0].line) <= 2
        for one, other in zip(old, new, strict=True)
    )
