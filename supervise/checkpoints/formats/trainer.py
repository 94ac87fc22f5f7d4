"""Hugging Face Trainer's `checkpoint-N/`, with DeepSpeed, FSDP or a PEFT adapter inside."""

import os
import re

from supervise.checkpoints import files, reading
from supervise.checkpoints.contents import Assessment, Contents, Folder, Format, State, assess, count_files
from supervise.checkpoints.formats import deepspeed, distributed, pretrained
from supervise.parse import pickles

STATE = "trainer_state.json"
UNFINISHED = "checkpoint-is-incomplete.txt"  # there while a save on SIGTERM is under way

_NAME = re.compile(r"checkpoint-\d+")
_RNG = r"rng_state(?:_\d+)?\.pth"
_DEEPSPEED = r"global_step\d+/.*_states\.pt"
_OPTIMIZER = r"(?:rank\d+-of-\d+-)?optimizer(?:_\d+(?:_rank\d+)?)?(?:\.pt.*|\.bin|/\.metadata)"


def claims(folder: Folder) -> bool:
    if any(re.fullmatch(_RNG, name) for name in folder.files):
        return not any(_NAME.fullmatch(name) for name in folder.folders)
    # The output directory itself gets these files too, from save_model and save_state.
    return bool(_NAME.fullmatch(folder.name) and folder.files & {STATE, UNFINISHED, "training_args.bin"})


def read(path: str, contents: Contents) -> None:
    contents.exact = contents.step is not None
    if STATE in contents.sizes:
        with reading.noting_faults(contents, STATE):
            progress = files.read_json_object(os.path.join(path, STATE))
            reading.note_step(contents, progress.get("global_step"))
            contents.last_step = pickles.whole_number(progress.get("max_steps"))
    arguments = reading.outline_of(path, "training_args.bin", contents)
    if "save_only_model" in arguments.top:
        contents.traits.add("model-only" if arguments.top["save_only_model"] is True else "full")
    ranks = max((reading.rank_count(state.get("num_processes")) for state in arguments.states), default=0)
    if ranks > 1 and "model-only" not in contents.traits:
        contents.needs.update({f"rng_state_{rank}.pth": 1 for rank in range(ranks)})
        contents.traits.add("ranks-known")
    deepspeed.read_tags(path, contents)
    distributed.read_shards(path, contents)


def judge(contents: Contents, before: Contents | None) -> Assessment:
    if UNFINISHED in contents.sizes:
        return Assessment(State.TORN, f"{UNFINISHED} is still there")
    sharded = reading.matching(_DEEPSPEED, contents)
    optimizer, rng = sharded or reading.matching(_OPTIMIZER, contents), reading.matching(_RNG, contents)
    bare = STATE in contents.sizes and not optimizer and not rng and "scheduler.pt" not in contents.sizes
    if (bare and "full" not in contents.traits) or "model-only" in contents.traits:
        return assess(contents, [STATE], "it was saved without optimizer state (save_only_model)", State.WEIGHTS_ONLY)

    needed = [STATE, *deepspeed.missing_parts(contents)]
    needed += reading.need_every_rank(r"rng_state_(\d+)\.pth", "rng_state_{}.pth", contents)
    if before and "ranks-known" not in contents.traits and "rng_state.pth" not in contents.sizes:
        needed += [match[0] for match in reading.matching(r"rng_state_\d+\.pth", before)]
    if not sharded:
        needed.append("scheduler.pt")
        if not reading.matching(rf"{pretrained.WEIGHTS}|pytorch_model_fsdp.*", contents):
            needed.append("model.safetensors")
    needed += [] if optimizer else ["optimizer.pt"]
    needed += [] if rng or "ranks-known" in contents.traits else ["rng_state.pth"]
    return assess(contents, needed, f"it has {STATE}, the optimizer and each rank's RNG, and {count_files(contents)}")


FORMAT = Format("trainer", read, judge, claims)
