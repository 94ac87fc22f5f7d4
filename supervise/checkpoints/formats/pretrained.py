"""A numbered folder from `save_pretrained`: a model or an adapter, and no training state."""

import re

from supervise.checkpoints import names, reading
from supervise.checkpoints.contents import Assessment, Contents, Folder, Format, State, assess

WEIGHTS = r"(?:[^/]+/)?(?:adapter_|pytorch_|diffusion_pytorch_)?model(?:\.\w+)?(?:-\d+-of-\d+)?\.(?:safetensors|bin)"


def claims(folder: Folder) -> bool:
    held = [name for name in folder.files if names.is_state_file(name)]
    begun = held or (folder.files & {"config.json", "adapter_config.json", "README.md"} and _only_text(folder))
    only_weights = all(re.fullmatch(WEIGHTS, name) for name in held) and not folder.folders
    return bool(names.names_a_save(folder.name) and begun and only_weights)


def _only_text(folder: Folder) -> bool:
    """What Trainer has written before the first weights."""
    only_text = all(names.is_log(name) or names.is_temporary(name) for name in folder.files)
    return only_text and names.says_checkpoint(folder.name)


def judge(contents: Contents, before: Contents | None) -> Assessment:
    needed = [] if reading.matching(WEIGHTS, contents) else ["model.safetensors"]
    return assess(contents, needed, "it holds weights and no optimizer state", State.WEIGHTS_ONLY)


FORMAT = Format("pretrained", lambda path, contents: None, judge, claims)
