"""accelerate's `save_state`. Nothing marks its end, so a save is held against the one before it."""

import os
import re

from supervise.checkpoints import names, reading
from supervise.checkpoints.contents import Assessment, Contents, Folder, Format, State, count_files, find_damage
from supervise.checkpoints.formats import deepspeed, distributed

_RNG = r"random_states_(\d+)\.pkl"
_WEIGHTS = r"model(?:_\d+)?\.safetensors|pytorch_model.*"
_OWN = rf"{_RNG}|{_WEIGHTS}|(?:optimizer|scheduler|sampler|dl_state_dict|scaler|custom_checkpoint)[._].*"


def claims(folder: Folder) -> bool:
    if any(re.fullmatch(_RNG, name) for name in folder.files):
        return True
    held = [name for name in folder.files | folder.folders if not names.is_temporary(name)]
    own = all(re.fullmatch(_OWN, name) or name in (deepspeed.POINTER, "zero_to_fp32.py") for name in held)
    return own and ("optimizer.bin" in held or is_automatic(folder.path))


def is_automatic(path: str) -> bool:
    """Named by accelerate, which sorts and rotates everything else in that folder too."""
    return bool(re.search(r"/checkpoints/checkpoint_\d+$", path))


def read(path: str, contents: Contents) -> None:
    deepspeed.read_tags(path, contents)
    distributed.read_shards(path, contents)
    if names.numbers_in(os.path.basename(path)).number is None and "random_states_0.pkl" in contents.sizes:
        earlier = [match[0] for match in reading.matching(rf"{_WEIGHTS}|optimizer.*", contents)]
        reading.note_rewriting(path, "random_states_0.pkl", earlier, contents)


def judge(contents: Contents, before: Contents | None) -> Assessment:
    needed = ["random_states_0.pkl", *reading.need_every_rank(_RNG, "random_states_{}.pkl", contents)]
    needed += deepspeed.missing_parts(contents)
    if before:
        # Shards in subfolders answer to their own manifests.
        needed += [match[0] for match in reading.matching(_OWN, before) if "/" not in match[0]]
    if damage := find_damage(contents, needed):
        return Assessment(State.TORN, damage)
    if not any(not re.fullmatch(_RNG, name) for name in contents.sizes):
        return Assessment(State.TORN, "it holds no weights")
    compared = "it has the files of the save before it" if before else "it has no earlier save to compare with"
    return Assessment(State.COMPLETE, f"{count_files(contents)}, and {compared}")


FORMAT = Format("accelerate", read, judge, claims)
