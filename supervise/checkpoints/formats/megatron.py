"""Megatron: `iter_0001000/`, then the tracker file beside it."""

import os
import re

from supervise.checkpoints import files, reading
from supervise.checkpoints.contents import Assessment, Contents, Folder, Format, find_damage
from supervise.checkpoints.formats import deepspeed, distributed

POINTER = "latest_checkpointed_iteration.txt"
# Newer releases prefer this file to the tracker, and fall back on the tracker without it.
BINARY_POINTER = "latest_train_state.pt"


def claims(folder: Folder) -> bool:
    if not re.fullmatch(r"iter_\d{7,15}", folder.name):
        return False
    own = bool(folder.files & {"common.pt", "metadata.json"}) or any(n.startswith("mp_rank_") for n in folder.folders)
    return own or os.path.exists(os.path.join(os.path.dirname(folder.path), POINTER))


def read(path: str, contents: Contents) -> None:
    distributed.read_shards(path, contents)
    with os.scandir(path) as entries:
        for entry in entries:
            if entry.name.startswith("mp_rank_") and entry.is_dir():
                held = reading.matching(rf"{re.escape(entry.name)}/model_(?:optim_)?rng\.pt", contents)
                contents.needs[held[0][0] if held else f"{entry.name}/model_optim_rng.pt"] = 1
    contents.pointer = files.read_pointer(os.path.join(os.path.dirname(path), POINTER))
    if contents.pointer and re.fullmatch(r"[0-9]{1,15}", contents.pointer):
        contents.pointed_at = int(contents.pointer) >= (contents.step or 0)


def judge(contents: Contents, before: Contents | None) -> Assessment:
    damage = find_damage(contents) if contents.sizes else "it is empty"
    if contents.pointer == "" and before:
        damage = find_damage(contents, before.sizes)
    return deepspeed.judge_by_pointer(contents, POINTER, damage)


FORMAT = Format("megatron", read, judge, claims)
