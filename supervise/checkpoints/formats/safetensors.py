"""One safetensors file: weights, and no optimizer."""

import os

from supervise.checkpoints import files, names, reading
from supervise.checkpoints.contents import Assessment, Contents, Format, State
from supervise.checkpoints.formats import torch_save


def read(path: str, contents: Contents) -> None:
    contents.traits.add(torch_save.WEIGHTS)
    with reading.noting_faults(contents, os.path.basename(path)):
        metadata = files.read_safetensors_header(path).get("__metadata__") or {}
        step = str(metadata.get("global_step", metadata.get("step", "")))
        if step.isdecimal() and len(step) < 16:
            reading.note_step(contents, int(step))


def judge(contents: Contents, before: Contents | None) -> Assessment:
    name = os.path.basename(contents.path)
    fault = contents.faults.get(name)
    if contents.step is None and not names.says_checkpoint(name) and not name.startswith(("last", "latest")):
        return Assessment(State.UNRELATED, f"an exported model that {fault}" if fault else "an exported model, whole")
    if fault:
        return Assessment(State.TORN, f"the file {fault}")
    return Assessment(State.COMPLETE, "its size matches its header; weights only")


FORMAT = Format("safetensors", read, judge, claims_file=lambda name: name.endswith(".safetensors"))
