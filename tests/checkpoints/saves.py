"""Writes checkpoints with the structure of real ones, without torch."""

import io
import json
import os
import pickle
import zipfile
from types import SimpleNamespace

from supervise.checkpoints.listing import choose_here, list_checkpoints

OPTIMIZER = {"optimizer": {"state": {}, "param_groups": []}}


class Storage:
    pass


def put(path, data=b"x"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data.encode() if isinstance(data, str) else data)
    return path


def tensors(count=3):
    return {f"layer{index}.weight": Storage() for index in range(count)}


def torch_bytes(state, storages=None, protocol=2):
    """`storages`: how many are written before the save is interrupted."""
    keys, data, archive = {}, io.BytesIO(), io.BytesIO()

    class Pickler(pickle.Pickler):
        def persistent_id(self, value):
            if isinstance(value, Storage):
                return ("storage", float, keys.setdefault(id(value), str(len(keys))), "cpu", 16)
            return None

    Pickler(data, protocol).dump(state)
    with zipfile.ZipFile(archive, "w") as written:
        written.writestr("archive/data.pkl", data.getvalue())
        for key in list(keys.values())[:storages]:
            written.writestr(f"archive/data/{key}", b"w" * 64)
        written.writestr("archive/version", "3")
    return archive.getvalue()


def torch_file(path, **state):
    return put(path, torch_bytes({"model": tensors(), **state}))


def safetensors_file(path):
    header = json.dumps(
        {"__metadata__": {"format": "pt"}, "w": {"dtype": "U8", "shape": [64], "data_offsets": [0, 64]}}
    )
    return put(path, len(header).to_bytes(8, "little") + header.encode() + b"w" * 64)


def cut(path):
    os.truncate(path, path.stat().st_size // 2)
    return path


def age(path, seconds):
    for file in [path, *path.rglob("*")]:
        os.utime(file, (moment := file.stat().st_mtime - seconds, moment))


def dcp(folder, ranks=2):
    places = [SimpleNamespace(relative_path=f"__{rank}_0.distcp", offset=40, length=60) for rank in range(ranks)]
    for place in places:
        age(put(folder / place.relative_path, b"w" * 100), 1)
    put(folder / ".metadata", pickle.dumps(SimpleNamespace(storage_data=dict(enumerate(places)))))
    return folder


def deepspeed(parent, step, tag=None, ranks=2, latest=True, stage=3):
    folder = parent / (tag or f"global_step{step}")
    facts = {"global_steps": step, "dp_world_size": ranks, "mp_world_size": 1, "param_shapes": [{"w": 1}]}
    for rank in range(ranks):
        torch_file(folder / f"{f'zero_pp_rank_{rank}_' * (stage == 3)}mp_rank_00_model_states.pt", **facts)
        torch_file(folder / f"bf16_zero_pp_rank_{rank}_mp_rank_00_optim_states.pt")
    if latest:
        put(parent / "latest", folder.name)
    return folder


def trainer(parent, step, ranks=2, inside=None, model_only=False):
    folder = parent / f"checkpoint-{step}"
    put(folder / "config.json", "{}")
    safetensors_file(folder / "model.safetensors")
    arguments = SimpleNamespace(save_only_model=model_only, distributed_state=SimpleNamespace(num_processes=ranks))
    put(folder / "training_args.bin", torch_bytes(arguments))
    put(folder / "trainer_state.json", json.dumps({"global_step": step, "log_history": [{"loss": float("nan")}]}))
    if model_only:
        return folder
    if inside == "deepspeed":
        deepspeed(folder, step, ranks=ranks)
    elif inside == "fsdp":
        (folder / "model.safetensors").unlink()
        dcp(folder / "pytorch_model_fsdp_0", ranks)
        dcp(folder / "optimizer_0", ranks)
    else:
        torch_file(folder / "optimizer.pt")
    if inside != "deepspeed":
        torch_file(folder / "scheduler.pt")
    for rank in range(ranks):
        torch_file(folder / (f"rng_state_{rank}.pth" if ranks > 1 else "rng_state.pth"))
    return folder


def accelerate(folder, ranks=2):
    safetensors_file(folder / "model.safetensors")
    for name in ("optimizer.bin", *(f"random_states_{rank}.pkl" for rank in range(ranks)), "custom_checkpoint_0.pkl"):
        torch_file(folder / name)
    return folder


def lightning(path, step, optimizer=True):
    state = {"epoch": 0, "global_step": step, "pytorch-lightning_version": "2.6", "state_dict": tensors()}
    return put(path, torch_bytes(state | ({"optimizer_states": [{}]} if optimizer else {})))


def megatron(parent, step, legacy=False, tracker=True):
    folder = parent / f"iter_{step:07}"
    if legacy:
        for part in ("mp_rank_00_000", "mp_rank_00_001"):
            torch_file(folder / part / "model_optim_rng.pt")
    else:
        torch_file(dcp(folder) / "common.pt")
    if tracker:
        put(parent / "latest_checkpointed_iteration.txt", str(step))
    return folder


def states(root, marker=None):
    return {one.path: one.state.value for one in list_checkpoints(str(root), marker)}


def chosen(root, marker=None):
    choice = choose_here(str(root), marker)
    return choice.chosen and choice.chosen.path


def every_file(root):
    return {path: path.read_bytes() for path in root.rglob("*") if path.is_file() and not path.is_symlink()}
