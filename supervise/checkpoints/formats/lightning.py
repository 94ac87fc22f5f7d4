"""Lightning's `.ckpt`: one torch.save file or, under DeepSpeed and sharded FSDP, a folder."""

import os

from supervise.checkpoints import reading
from supervise.checkpoints.contents import Assessment, Contents, Folder, Format, State, assess, count_files
from supervise.checkpoints.formats import deepspeed, distributed, torch_save


def claims_folder(folder: Folder) -> bool:
    return folder.name.endswith(".ckpt") and ("checkpoint" in folder.folders or distributed.claims(folder))


def read(path: str, contents: Contents) -> None:
    if not os.path.isdir(path):
        torch_save.read(path, contents)
        return
    deepspeed.read_tags(path, contents)
    distributed.read_shards(path, contents)
    contents.traits.add("folder")
    holder = reading.matching(r"meta\.pt|checkpoint/.*mp_rank_00_model_states\.pt", contents)
    state = reading.outline_of(path, holder[0][0], contents).top if holder else {}
    reading.note_step(contents, state.get("global_step"))


def judge(contents: Contents, before: Contents | None) -> Assessment:
    if "folder" not in contents.traits:
        finding = torch_save.judge(contents, before)
        if finding.state is State.COMPLETE and torch_save.NO_OPTIMIZER in contents.traits:
            return Assessment(State.WEIGHTS_ONLY, "it was saved without optimizer state (save_weights_only)")
        return finding
    return assess(contents, deepspeed.missing_parts(contents) or [".metadata", "meta.pt"], count_files(contents))


FORMAT = Format(torch_save.LIGHTNING, read, judge, claims_folder, lambda name: name.endswith(".ckpt"))
