"""torch.distributed.checkpoint, which FSDP and torchtitan use: shards, then `.metadata`."""

import os
import re

from supervise.checkpoints import files, reading
from supervise.checkpoints.contents import Assessment, Contents, Folder, Format, assess, count_files
from supervise.parse import pickles

_METADATA = r"(?:__\d+)?\.metadata"


def claims(folder: Folder) -> bool:
    return ".metadata" in folder.files or any(name.endswith(".distcp") for name in folder.files)


def read_shards(path: str, contents: Contents) -> None:
    """Note what each distributed checkpoint in or below `path` needs. Other formats hold them too."""
    for shard in reading.matching(r"(.*/)?__(\d+)_\d+\.distcp", contents):
        prefix = shard[1] or ""
        # Saved without collectives, each rank has metadata of its own.
        own = f"{prefix}__{shard[2]}.metadata"
        contents.needs.setdefault(own if own in contents.sizes else f"{prefix}.metadata", 1)
    for metadata in reading.matching(rf"(.*/)?{_METADATA}", contents):
        with reading.noting_faults(contents, metadata[0]):
            lengths = _shard_lengths(files.read_bytes(os.path.join(path, metadata[0])))
            shards = {(metadata[1] or "") + name: length for name, length in lengths.items()}
            contents.needs.update(shards)
            reading.note_rewriting(path, metadata[0], [name for name in shards if name in contents.sizes], contents)


def _shard_lengths(metadata: bytes) -> dict[str, int]:
    try:
        states = pickles.outline(metadata).states
    except ValueError:
        raise files.Torn("is cut short") from None
    except pickles.TooLarge:
        return dict.fromkeys((name.decode() for name in re.findall(rb"__\d+_\d+\.distcp", metadata)), 1)
    lengths: dict[str, int] = {}
    for state in states:
        if isinstance(name := state.get("relative_path"), str):
            end = sum(pickles.whole_number(state.get(key)) or 0 for key in ("offset", "length"))
            lengths[name] = max(end, lengths.get(name, 0))
    return lengths


def judge(contents: Contents, before: Contents | None) -> Assessment:
    described = reading.matching(_METADATA, contents)
    each_rank = reading.need_every_rank(r"__(\d+)\.metadata", "__{}.metadata", contents)
    if before and each_rank:
        each_rank += [match[0] for match in reading.matching(_METADATA, before)]
    needed = each_rank if described else [".metadata"]
    return assess(contents, needed, f".metadata was written last, and {count_files(contents)}")


FORMAT = Format("dcp", read_shards, judge, claims)
