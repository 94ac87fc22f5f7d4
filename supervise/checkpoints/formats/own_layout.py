"""A folder in a script's own layout. Its marker file vouches for it, or else the save before it does."""

import os
import re
from collections import Counter

from supervise.checkpoints import files, names, reading
from supervise.checkpoints.contents import Assessment, Contents, Format, State, assess, count_files, find_damage
from supervise.checkpoints.formats import distributed, torch_save

_CHECKED = (*files.TORCH_SUFFIXES, *files.SHARED_SUFFIXES, ".safetensors")
_TENSORS = "tensors"
_LARGEST_UNCHECKED = 1 << 20  # a larger file is part of the state
_RESULT = re.compile(r"eval|metric|result|score|sample|pred|log", re.I)  # may be added to a save later


def judge_marked(contents: Contents, before: Contents | None) -> Assessment:
    return assess(contents, (), f"it has the marker file, and {count_files(contents)}")


def read_folder(path: str, contents: Contents) -> None:
    for name in _parts(contents):
        with reading.noting_faults(contents, name):
            try:
                _read_part(os.path.join(path, name), contents)
            except files.Foreign:
                if contents.sizes[name] > _LARGEST_UNCHECKED:
                    raise


def _read_part(path: str, contents: Contents) -> None:
    if path.endswith(".json"):
        files.read_json_object(path)
    elif not path.endswith(_CHECKED):
        raise files.Foreign("is of a kind that cannot be checked")
    else:
        if not path.endswith(".safetensors") and b"param_groups" in files.read_torch_pickle(path):
            contents.traits.add(torch_save.OPTIMIZER)
        contents.traits.add(_TENSORS)


def _parts(contents: Contents) -> list[str]:
    kept = (name for name in sorted(contents.sizes) if name.endswith(".json") or not names.is_log(name))
    return [name for name in kept if not _RESULT.search(name)]


def judge_folder(contents: Contents, before: Contents | None) -> Assessment:
    if not contents.sizes:
        return Assessment(State.TORN, "it is empty")
    if damage := find_damage(contents):
        return Assessment(State.TORN, damage)
    advice = "name the file that it gets last with --checkpoint-marker"
    if _TENSORS not in contents.traits:
        return Assessment(State.UNKNOWN, f"its layout is unknown; {advice}")
    here, earlier = (Counter(map(names.series_of, _parts(save) if save else ())) for save in (contents, before))
    if lacking := earlier - here:
        return Assessment(State.TORN, f"it lacks {min(lacking)}, which the save before it has")
    if before:
        return Assessment(State.COMPLETE, f"{count_files(contents)}, and it has the files of the save before it")
    if torch_save.OPTIMIZER in contents.traits and (len(here) > 1 or "optim" not in min(here).lower()):
        return Assessment(State.COMPLETE, f"it has weights and an optimizer, and {count_files(contents)}")
    return Assessment(
        State.UNKNOWN, f"it lacks weights or an optimizer, and there is no earlier save to compare; {advice}"
    )


# Discovery gives these out itself, to what no other format claims.
MARKED = Format("marker", distributed.read_shards, judge_marked)
FOLDER = Format("folder", read_folder, judge_folder)
