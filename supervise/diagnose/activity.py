"""What a process is doing, read from its stacks."""

import re
from dataclasses import dataclass, replace
from enum import Enum
from functools import lru_cache

from supervise.model.evidence import Stacks
from supervise.model.stacks import Frame, Snapshot, Thread
from supervise.parse.operations import POINT_TO_POINT, operation_name
from supervise.stacks.frames import function_name, is_own, is_python, own_frame, place
from supervise.stacks.waiting import DRIVER_WAIT_CHANNEL


class Doing(Enum):
    """The value completes the sentence "Rank 3 ..."."""

    COLLECTIVE = "waits in a collective"
    POINT_TO_POINT = "waits to send or receive"
    RENDEZVOUS = "waits for its peers to join"
    BACKWARD = "is in the backward pass"
    DEVICE_WAIT = "waits for its GPU"
    DRIVER = "is stuck inside the GPU driver"
    LOADER = "waits for its data loader"
    STORAGE = "waits for storage"
    LOCK = "waits on a lock"
    LOCK_FILE = "waits on a lock file"
    EXITING = "cannot exit: it waits for one of its threads"
    SAVING = "is saving a checkpoint"
    COMPILING = "is compiling"
    NETWORK = "waits on a network service"
    CHILD = "waits for a child process"
    DEBUGGER = "is paused in a debugger"
    STOPPED = "has been stopped by a signal"
    GONE = "has exited"
    ELSEWHERE = "is busy elsewhere"
    UNSEEN = "could not be read"


WAITS_FOR_PEERS = {Doing.COLLECTIVE, Doing.POINT_TO_POINT, Doing.RENDEZVOUS}
# With NCCL a waiter runs ahead and blocks in a later call; DDP's collectives have no Python frame at all.
MAY_WAIT_FOR_PEERS = {Doing.BACKWARD, Doing.DEVICE_WAIT, Doing.DRIVER}


@dataclass(frozen=True, slots=True)
class Activity:
    doing: Doing
    frames: tuple[Frame, ...] = ()  # of the telling thread, then of the thread that waits for it; innermost first
    telling: Frame | None = None  # the frame that shows what it does
    own: Frame | None = None
    operation: str = ""
    active: bool | None = None

    @property
    def where(self) -> str | None:
        return place(self.own)


# Each is searched for in "file:function", in the library frames below the user's innermost; the first match wins.
_SIGNS = tuple(
    (doing, re.compile(pattern))
    for doing, pattern in (
        (Doing.DEBUGGER, r"(?:^|/)(?:i?pdb|bdb)\.py:|pydevd.*:_?do_wait_suspend|debugpy.*:wait_for_client"),
        (Doing.LOCK_FILE, r"file_baton\.py:wait|filelock/.*:acquire|:fcntl_(?:flock|lockf)"),
        (Doing.RENDEZVOUS, r":(?:init_process_group|_store_based_barrier|_new_process_group_helper)$|rendezvous\.py:"),
        (Doing.POINT_TO_POINT, r"pipe/p2p\.py:|p2p_communication\.py:|pipelining/.*:_wait_batch_p2p"),
        (
            Doing.COLLECTIVE,
            r"distributed_c10d\.py:(?!_object_to|_tensor_to)|deepspeed/comm/|horovod/.*:synchronize"
            r"|_functional_collectives|_fsdp_collectives\.py:|distributed/utils\.py:_(?:verify_param|sync_)"
            r"|parallel/distributed\.py:(?:_sync_|_distributed_broadcast|_pre_forward|_check_global|_match_all)"
            r"|zero/(?:stage3|partitioned_param_coordinator|partition_parameters)\.py:"
            r".*(?:fetch_sub_module|all_gather|partition_grads|reduce_)"
            r"|:(?:c10d::\w*(?:Work|ProcessGroup)|gloo::|p?nccl[A-Z])",
        ),
        (Doing.LOADER, r"utils/data/(?:dataloader|_utils/fetch)\.py:"),
        (Doing.SAVING, r"serialization\.py:_?save|:save_(?:file|pretrained|checkpoint)$|checkpoint/filesystem\.py:"),
        (Doing.COMPILING, r"cpp_extension\.py:|torch/_inductor/(?:compile_fx|codecache|async_compile)|triton/compiler"),
        (Doing.EXITING, r"threading\.py:_shutdown|multiprocessing/util\.py:_exit_function"),
        (Doing.DEVICE_WAIT, r"cuda/(?:_*init_*|streams)\.py:synchronize|:cu\w+Synchronize|::_local_scalar_dense_cuda"),
        (Doing.DRIVER, r"libcuda(?:rt)?[.-]|libamdhip|:cu(?:da)?(?:Launch|Mem|Malloc|Free|Stream|Event|Device|Ctx)"),
        (
            Doing.NETWORK,  # clients hand transfers to threads of their own, and wait for those
            r"(?:^|/)(?:(?:socket|ssl|http/client)\.py:|fsspec/asyn\.py:"
            r"|(?:boto3|botocore|s3transfer|s3fs|gcsfs|huggingface_hub|requests|urllib3|httpx|grpc|wandb|mlflow)/)",
        ),
        (Doing.CHILD, r"(?:^|/)subprocess\.py:|popen_fork\.py:"),
        (Doing.BACKWARD, r"torch/autograd/(?:graph|_*init_*)\.py:|:torch::autograd::Engine::execute"),
        (
            Doing.LOCK,
            r"(?:^|/)(?:threading|queue|multiprocessing/(?:synchronize|queues|pool)|futures/_base)\.py:"
            r"(?:wait|join|get|put|acquire|result|__enter__|_wait_for_tstate_lock)$|logging/_*init_*\.py:_?acquire"
            r"|:(?:PyThread_acquire_lock|(?:lock_PyThread|rlock|semlock)_acquire|acquire_timed|_PyMutex_Lock)"
            r"|:\w*(?:lll_lock_wait|pthread_mutex_lock|pthread_rwlock_\w+lock|gomp_\w*barrier_wait)",
        ),
    )
)
_AWAITED = (
    ("a queue", re.compile(r"queues?\.py:")),
    ("a task's result", re.compile(r"futures/_base\.py:|pool\.py:")),
    ("a thread to end", re.compile(r"threading\.py:join")),
    ("an event or a condition", re.compile(r"(?:threading|synchronize)\.py:wait")),
)
_ZERO_PHASES = (("gathers parameters", "fetch_sub_module"), ("reduces gradients", "reduce_"))
_STORAGE_CHANNEL = re.compile(r"nfs|rpc_wait|ptlrpc|lustre|osc_|cl_sync|ceph|fuse|request_wait|io_sched|on_page|folio")
_FILE_LOCK_CHANNEL = re.compile(r"locks_lock_|(?:flock|posix)_lock_|fcntl_setlk")
_AUTOGRAD_THREAD = re.compile(r"torch/autograd/|deepspeed/runtime/|fsdp/|autograd::Engine::thread_")
_PREFETCHER = re.compile(r":_*(?:next|iter|next_batch|get_batch)_*$")  # a queue that a framework fills with batches
_IMPORTING = re.compile(r"importlib[./]_bootstrap")
_PYTHON_THREAD = re.compile(r"threading\.py:_?bootstrap")
_OPERATOR = re.compile(r":at::")
_BYSTANDER = re.compile(
    r"tqdm/_monitor|wandb/|mlflow/|tensorboard|supervise/probe/|sitecustomize|pin_memory\.py|queues\.py:_feed"
    r"|futures/thread\.py:_worker$"
)
_NO_RANK = re.compile(
    r"elastic/agent/|distributed/run\.py|launcher/(?:launch|runner)\.py|commands/launch\.py|resource_tracker\.py"
    r"|compile_worker/|wandb/sdk/service|multiprocessing/spawn\.py:(?:start_processes|join)$"
    r"|multiprocessing/pool\.py:worker$|futures/process\.py:_process_worker|managers\.py:serve_forever"
)


def read_activity(stacks: Stacks) -> Activity:
    if stacks.gone:
        return Activity(Doing.GONE)
    activity = _read_snapshot(stacks.threads, stacks.who.pid)
    if stacks.native and activity.doing in (Doing.ELSEWHERE, Doing.BACKWARD, Doing.UNSEEN):
        native = _read_snapshot(stacks.native, stacks.who.pid)
        in_passing = native.doing is Doing.LOCK and (activity.active or stacks.moving)  # malloc takes locks too
        in_passing = in_passing or (activity.doing is Doing.ELSEWHERE and _apart(activity.own, native.own))
        if (native.doing not in (Doing.ELSEWHERE, Doing.UNSEEN) and not in_passing) or not activity.frames:
            activity = replace(native, own=activity.own or native.own, frames=activity.frames or native.frames)
    if stacks.state.startswith("T"):
        return replace(activity, doing=Doing.STOPPED)
    if activity.doing is Doing.ELSEWHERE and _FILE_LOCK_CHANNEL.match(stacks.wait_channel):
        return replace(activity, doing=Doing.LOCK_FILE)
    if activity.doing not in WAITS_FOR_PEERS and stacks.state.startswith("D"):
        if DRIVER_WAIT_CHANNEL.search(stacks.wait_channel):
            return replace(activity, doing=Doing.DRIVER)
        if _STORAGE_CHANNEL.search(stacks.wait_channel):
            return replace(activity, doing=Doing.STORAGE)
    return activity


def _apart(python: Frame | None, native: Frame | None) -> bool:
    """Native stacks are taken at another moment. At another line of the user's, they caught a process that moves."""
    return bool(python and native) and place(python) != place(native)


def is_loader_worker(stacks: Stacks) -> bool:
    return _worker_loop(_main_frames(stacks)) is not None


def is_stuck_worker(stacks: Stacks) -> bool:
    """A DataLoader worker that is inside the dataset, not waiting for its next index."""
    frames = _main_frames(stacks)
    depth = _worker_loop(frames)
    return bool(depth) and not frames[(depth or 0) - 1].file.endswith("queues.py")


def is_no_rank(stacks: Stacks) -> bool:
    """A launcher or some other helper, in a dump of every Python process on a machine."""
    return _shows(_NO_RANK, _main_frames(stacks))


def _main_frames(stacks: Stacks) -> tuple[Frame, ...]:
    return _main_thread(stacks.threads, stacks.who.pid).frames if stacks.threads else ()


@lru_cache(1024)
def _worker_loop(frames: tuple[Frame, ...]) -> int | None:
    return next((depth for depth, frame in enumerate(frames) if frame.function == "_worker_loop"), None)


def _main_thread(threads: Snapshot, pid: int | None) -> Thread:
    named = (thread for thread in threads if thread.id == pid or thread.name == "MainThread")
    return next(named, None) or next((thread for thread in threads if thread.frames), threads[0])


def _read_snapshot(threads: Snapshot, pid: int | None) -> Activity:
    """The main thread tells, unless it only waits for another: the autograd thread on a GPU, or one of the user's."""
    if not any(thread.frames for thread in threads):
        return Activity(Doing.UNSEEN)
    main = _main_thread(threads, pid)
    outer = _read_thread(main.frames, main.active)
    others = [t for t in threads if t.frames and t is not main and not _shows(_BYSTANDER, t.frames)]
    if outer.doing is Doing.BACKWARD:
        for thread in filter(_is_autograd, others):
            inner = _read_thread(thread.frames + main.frames, thread.active)
            if inner.doing is not Doing.BACKWARD or is_python(thread.frames[0]):
                return inner
    elif outer.doing in (Doing.LOCK, Doing.EXITING) or not any(map(is_python, outer.frames)):
        inners = [_read_thread(thread.frames, thread.active) for thread in others]
        for inner in inners:
            in_driver = inner.doing is Doing.DRIVER and (inner.own or _shows(_OPERATOR, inner.frames))
            if in_driver or (inner.doing in WAITS_FOR_PEERS and inner.own):
                return inner
        if outer.doing is Doing.EXITING and (held := next((inner for inner in inners if inner.own), None)):
            return replace(outer, own=held.own, frames=held.frames)
    return outer


def _is_autograd(thread: Thread) -> bool:
    """Python did not start it, and it runs a hook or a backward function."""
    if _shows(_PYTHON_THREAD, thread.frames):
        return False
    return is_python(thread.frames[-1]) or _shows(_AUTOGRAD_THREAD, thread.frames)


@lru_cache(4096)
def _shows(pattern: re.Pattern[str], frames: tuple[Frame, ...]) -> bool:
    return any(pattern.search(_spell(frame)) for frame in frames)


def _spell(frame: Frame) -> str:
    return f"{frame.file}:{function_name(frame)}"


@lru_cache(4096)
def _read_thread(frames: tuple[Frame, ...], active: bool | None) -> Activity:
    depth = next((depth for depth, frame in enumerate(frames) if is_own(frame)), len(frames))
    own = own_frame(frames)
    importing = any(_IMPORTING.search(frame.file) for frame in frames[:depth])
    for doing, pattern in _SIGNS:
        if importing and doing in WAITS_FOR_PEERS:
            continue  # torch imports much of itself on a first call
        # A dataset is the user's own code, called by the loader.
        found = [f for f in (frames if doing is Doing.LOADER else frames[:depth]) if pattern.search(_spell(f))]
        if doing is Doing.LOCK and any(frame.function == "take_gil" for frame in frames):
            break
        if found and doing is Doing.COLLECTIVE:
            operation = _operation(frames[:depth])
            doing = Doing.POINT_TO_POINT if operation in POINT_TO_POINT else doing
            return Activity(doing, frames, found[0], own, operation, active)
        if found and doing is Doing.LOCK and any(_PREFETCHER.search(_spell(frame)) for frame in frames[: depth + 1]):
            doing = Doing.LOADER
        if found:
            return Activity(doing, frames, found[-1] if doing is Doing.DRIVER else found[0], own, "", active)
    return Activity(Doing.ELSEWHERE, frames, own or (frames[0] if frames else None), own, "", active)


def _operation(frames: tuple[Frame, ...]) -> str:
    zero = [function_name(frame) for frame in frames if "deepspeed/runtime/zero/" in frame.file]
    for phase, mark in _ZERO_PHASES:
        if any(mark in function for function in zero):
            return phase
    names = (function_name(frame).rpartition("::")[2].removeprefix("nccl") for frame in frames)
    return next(filter(None, map(operation_name, names)), "")


def awaited(activity: Activity) -> str:
    """What a process in a LOCK wait waits for, if that is more than a lock."""
    inner = activity.frames[: activity.frames.index(activity.own)] if activity.own in activity.frames else ()
    return next((thing for thing, pattern in _AWAITED if _shows(pattern, inner or activity.frames)), "")


def zero_phase(activity: Activity) -> str:
    """What a ZeRO rank is doing, as a verb phrase; empty for any other."""
    return activity.operation if any(activity.operation == phase for phase, _ in _ZERO_PHASES) else ""


@lru_cache(64)
def is_first_collective(frames: tuple[Frame, ...]) -> bool:
    """The collectives with which a framework sets a model up."""
    starts = ("_verify_param_shape_across_processes", "_sync_module_states", "_broadcast_model")
    return any(function_name(frame) in starts for frame in frames)
