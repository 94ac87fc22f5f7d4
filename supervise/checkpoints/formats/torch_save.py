"""One file from `torch.save`. Its keys and its name tell a checkpoint from any other tensors."""

import os
import re

from supervise import log
from supervise.checkpoints import files, names, reading
from supervise.checkpoints.contents import Assessment, Contents, Format, State, find_damage
from supervise.parse import pickles

NAME, LIGHTNING = "torch.save", "lightning"
TRAINING_STATE = "training-state"  # a model among other things
OPTIMIZER = "optimizer"
WEIGHTS = "weights"  # a bare state_dict
COUNTS = "counts"  # a step or an epoch
NO_OPTIMIZER = "no-optimizer"

_STEP_KEYS = (
    *("global_step", "global_steps", "step", "iteration", "iter_num", "iter", "num_updates"),
    *("train_step", "completed_steps", "current_step", "steps", "step_count"),
)
_NESTS = ("meta", "state", "train_state", "trainer_state", "extra_state")
_STATE_KEY = re.compile(r"optim|state_dict|^(?:model|net|network|module|_modules|opt|weights)(?:_state)?$", re.I)
_OPTIMIZER_KEY = re.compile(r"optim|^opt(?:_|$)", re.I)
_WEIGHT_KEY = re.compile(r"(?:^|\.)(?:weight|bias)$")
_NOT_STATE = re.compile(r"(?:training_args|pytorch_model|adapter_model|latest_train_state)\b")


def claims(name: str) -> bool:
    if _NOT_STATE.match(name):
        return False
    if name.lower().endswith(files.SHARED_SUFFIXES) or not names.is_state_file(name):
        # `checkpoint-20` or `ckpt_20.msgpack`: worth a look, and not to be overwritten if we cannot read it.
        numbered = names.names_a_save(name.partition(".")[0]) and not name.partition(".")[0].isdigit()
        return not names.is_log(name) and (numbered or names.is_state_file(name) and names.says_checkpoint(name))
    return True


def read(path: str, contents: Contents) -> None:
    name = os.path.basename(path)
    with reading.noting_faults(contents, name):
        try:
            _note_keys(files.read_torch_pickle(path), contents)
        except ValueError:
            raise files.Torn("has a damaged pickle") from None
        except pickles.TooLarge:
            contents.traits |= {TRAINING_STATE, OPTIMIZER}
    if name in contents.faults:
        with log.suppress(ValueError, pickles.TooLarge):
            _note_keys(files.read_leading_pickle(path), contents)


def _note_keys(data: bytes, contents: Contents) -> None:
    top = pickles.outline(data).top
    places = [top, *(top[nest] for nest in _NESTS if isinstance(top.get(nest), dict))]
    steps = [pickles.whole_number(place.get(key)) for place in places for key in _STEP_KEYS]
    if counts := [step for step in steps if step is not None]:
        reading.note_step(contents, counts[0])
        contents.traits.add(COUNTS)
    if (epoch := pickles.whole_number(top.get("epoch"))) is not None:
        contents.epoch = epoch
        contents.traits.add(COUNTS)
    keys = [key for key in top if isinstance(key, str)]
    weights_at_top = any(_WEIGHT_KEY.search(key) for key in keys)
    if weights_at_top or (contents.path.rpartition("/")[2].startswith("best") and b"param_groups" not in data):
        contents.traits.add(WEIGHTS)
    elif any(_STATE_KEY.search(key) for key in keys) or b".weight" in data:
        contents.traits.add(TRAINING_STATE)
    if TRAINING_STATE in contents.traits and (b"param_groups" in data or any(map(_OPTIMIZER_KEY.search, keys))):
        contents.traits.add(OPTIMIZER)
    contents.format = LIGHTNING if "pytorch-lightning_version" in top else NAME
    if "optimizer_states" not in top:
        contents.traits.add(NO_OPTIMIZER)


def guess_step(path: str) -> int | None:
    """A search for the bytes of a step's key and value, many times quicker than a scan. Check it before use."""
    data = b""
    with log.suppress(OSError):
        data = files.read_leading_pickle(path, 1 << 20)
    for key in _STEP_KEYS:
        literal = re.escape(b"X" + len(key).to_bytes(4, "little") + key.encode())
        if not (first := re.search(literal + rb"(q.|r....)", data, re.S)):
            continue
        # Once an optimizer's state has used the key, it is only referred to by its number.
        reference = re.escape((b"h" if len(first[1]) == 2 else b"j") + first[1][1:])
        for spelling in (literal + rb"(?:q.|r....)", reference):
            if value := re.search(spelling + rb"(K.|M..|J....)", data, re.S):
                return int.from_bytes(value[1][1:], "little")
    return None


def judge(contents: Contents, before: Contents | None) -> Assessment:
    name = os.path.basename(contents.path)
    related = _is_checkpoint(contents) or (bool(contents.faults) and before is not None and _is_checkpoint(before))
    if not related:
        condition = find_damage(contents) or contents.foreign or "it is whole"
        return Assessment(State.UNRELATED, f"{condition}, and nothing says that it is a checkpoint")
    if contents.foreign:
        return Assessment(State.UNKNOWN, contents.foreign)
    if name in contents.faults:
        return Assessment(State.TORN, f"the file {contents.faults[name]}")
    bare = "; weights only" if WEIGHTS in contents.traits else ""
    return Assessment(State.COMPLETE, f"the file is whole and holds every storage{bare}")


def _is_checkpoint(contents: Contents) -> bool:
    name, numbers = os.path.basename(contents.path), names.numbers_of(contents.path)
    if names.names_a_start_file(name) and not contents.traits & {OPTIMIZER, COUNTS}:
        return False
    if TRAINING_STATE in contents.traits:
        return True
    if "optim" in name.lower() and not contents.faults:
        return False
    if contents.traits & {WEIGHTS, COUNTS}:
        return numbers.number is not None or names.suggests_state(name)
    unread = bool(contents.faults or contents.foreign)
    numbered = (numbers.step, numbers.epoch) != (None, None)
    return numbered or names.says_checkpoint(name) or (unread and names.suggests_state(name))


FORMAT = Format(NAME, read, judge, claims_file=claims)
