"""DeepSpeed: a folder of shards for each tag, then `latest` beside it."""

import os
import re

from supervise.checkpoints import files, names, reading
from supervise.checkpoints.contents import Assessment, Contents, Folder, Format, State, count_files, find_damage

POINTER = "latest"

_MODEL = r"(.*/)?(zero_pp_rank_\d+_)?mp_rank_(\d+)_model_states\.pt"
_OPTIMIZER = r"(.*/)?((?:bf16_)?)zero_pp_rank_\d+_mp_rank_\d+_optim_states\.pt"


def claims(folder: Folder) -> bool:
    return any(name.endswith(("_model_states.pt", "_optim_states.pt")) for name in folder.files)


def read_tags(path: str, contents: Contents) -> None:
    """Note the shards that each tag in or below `path` needs. Other formats hold them too."""
    first_of_tag = {model[1] or "": model for model in reversed(reading.matching(_MODEL, contents))}
    for prefix, model in first_of_tag.items():
        state = reading.outline_of(path, model[0], contents).top
        if not prefix:
            reading.note_step(contents, state.get("global_steps"))
        replicas, slices = (reading.rank_count(state.get(key)) for key in ("dp_world_size", "mp_world_size"))
        if replicas * slices > reading.MAX_RANKS:
            continue
        optimizers = [match for match in reading.matching(_OPTIMIZER, contents) if (match[1] or "") == prefix]
        for part in range(slices):
            shards = [f"zero_pp_rank_{rank}_mp_rank_{part:02}" for rank in range(replicas)]
            for shard in shards if model[2] else [f"mp_rank_{part:02}"]:
                contents.needs[f"{prefix}{shard}_model_states.pt"] = 1
            # Without ZeRO the optimizer is in the model's file, and `param_shapes` is empty.
            for shard in shards if optimizers or state.get("param_shapes") else ():
                contents.needs[f"{prefix}{optimizers[0][2] if optimizers else ''}{shard}_optim_states.pt"] = 1


def missing_parts(contents: Contents) -> list[str]:
    """What a DeepSpeed save inside another format must have beside the shards that it names itself."""
    tags = {match[1] for match in reading.matching(r"([^/]+/).*_(?:model|optim)_states\.pt", contents)}
    described = {match[1] for match in reading.matching(_MODEL, contents)}
    return [POINTER, *(f"{tag}mp_rank_00_model_states.pt" for tag in tags - described)] if tags else []


def read(path: str, contents: Contents) -> None:
    read_tags(path, contents)
    parent, tag = os.path.split(path)
    pointer = os.path.join(parent, POINTER)
    contents.pointer = files.read_pointer(pointer)
    if not contents.pointer:
        return
    if contents.pointer == tag:
        contents.pointed_at = True
        if not re.search(r"\d", tag):
            reading.note_rewriting(path, f"../{POINTER}", list(contents.sizes), contents)
    elif names.series_of(contents.pointer) == names.series_of(tag):
        contents.pointed_at = _digits(contents.pointer) > _digits(tag)
    else:
        contents.pointed_at = os.stat(pointer).st_mtime >= contents.modified


def _digits(tag: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d{1,15}", tag)]


def judge(contents: Contents, before: Contents | None) -> Assessment:
    damage = find_damage(contents, [] if reading.matching(_MODEL, contents) else ["mp_rank_00_model_states.pt"])
    return judge_by_pointer(contents, POINTER, damage)


def judge_by_pointer(contents: Contents, pointer: str, damage: str) -> Assessment:
    if damage:
        return Assessment(State.DOUBTFUL if contents.pointed_at else State.TORN, damage)
    if contents.pointed_at:
        return Assessment(State.COMPLETE, f"{pointer} names it or a later one, and {count_files(contents)}")
    if contents.pointer == "":
        return Assessment(State.COMPLETE, f"{count_files(contents)}; {pointer} was cut off as it was rewritten")
    if contents.pointer is None:
        return Assessment(State.DOUBTFUL, f"no {pointer} beside it says that its save ended")
    return Assessment(State.DOUBTFUL, f"{pointer} still names {contents.pointer[:80]}")


FORMAT = Format("deepspeed", read, judge, claims)
