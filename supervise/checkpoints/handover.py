"""How a checkpoint reaches the job, and what can be said of that before it starts."""

import os
import re
import shlex
from collections.abc import Sequence

from supervise import log
from supervise.checkpoints import names
from supervise.checkpoints.hints import saves_in_command
from supervise.config import Options
from supervise.errors import SuperviseError
from supervise.model.run import Checkpoint

MAX_SCRIPT_BYTES = 1 << 20
HOOKED_FORMATS = ("trainer", "lightning")

_PLACEHOLDER = re.compile(r"\{(checkpoint|parent|name|step)\}")


def resume_arguments(template: str | None, checkpoint: Checkpoint) -> tuple[str, ...]:
    """The text is split before it is filled in, so a path stays one argument whatever is in it."""
    if checkpoint.step is None and "{step}" in (template or ""):
        raise SuperviseError(
            f"--resume-arg asks for {{step}}, but {checkpoint.path} has no step in it or in its name.",
            "Use {checkpoint}, or save the step under the key 'step'.",
        )
    parent, name = os.path.split(checkpoint.path)
    values = {"checkpoint": checkpoint.path, "parent": parent, "name": name, "step": str(checkpoint.step)}
    return tuple(_PLACEHOLDER.sub(lambda match: values[match[1]], word) for word in shlex.split(template or ""))


def path_in_command(template: str | None, command: Sequence[str], chosen: str) -> str | None:
    """A checkpoint that is there, and that the command itself says to go on from."""
    series = names.series_of(os.path.realpath(chosen))
    saves = saves_in_command(command)
    named = [path for path, resumes in saves if resumes or names.series_of(os.path.realpath(path)) == series]
    return next(filter(os.path.exists, (_value_of_flag(template, command) or "", *named)), None)


def _value_of_flag(template: str | None, command: Sequence[str]) -> str | None:
    """What the command itself gives to the flag that --resume-arg would add."""
    words = shlex.split(template or "")
    for before, word in zip(("", *words), words, strict=False):
        if not word.endswith("{checkpoint}"):
            continue
        flag = word.removesuffix("{checkpoint}").rstrip("=") or before
        for given, value in zip(command, (*command[1:], ""), strict=True):
            if flag and given.partition("=")[0] == flag:
                return given.partition("=")[2] or value
    return None


def check_options(options: Options, command: Sequence[str]) -> None:
    if re.match(r"[A-Za-z][A-Za-z0-9+.-]+://", options.checkpoint_dir or ""):
        raise SuperviseError("--checkpoint-dir is a URL, and only folders can be read.", "Give a mounted path.")
    marker = options.checkpoint_marker
    if marker and (os.path.isabs(marker) or os.path.normpath(marker) != marker or marker.startswith("..")):
        raise SuperviseError(
            f"--checkpoint-marker {marker!r} is no name inside a checkpoint.", "Give one such as DONE."
        )
    for field in re.findall(r"(?<!\$)\{(\w+)\}", options.resume_arg or ""):
        if not _PLACEHOLDER.fullmatch(f"{{{field}}}"):
            raise SuperviseError(
                f"--resume-arg has the unknown placeholder {{{field}}}.",
                "Use {checkpoint}, {parent}, {name} or {step}.",
            )


def read_script(command: Sequence[str]) -> str:
    """The text of the scripts and configs that the command names. It may block, and is only searched for words."""
    texts = []
    words = (piece.rpartition("=")[2] for word in command for piece in word.split())
    for word in [word for word in words if word.endswith((".py", ".sh", ".yaml", ".yml", ".json", ".toml"))][:8]:
        with log.suppress(OSError, ValueError):
            if os.path.isfile(word):
                with open(word, "rb") as file:
                    texts.append(file.read(MAX_SCRIPT_BYTES).decode(errors="replace"))
    return "\n".join(texts)


def forecast(options: Options, command: Sequence[str], script: str) -> str | None:
    """Whether a resume will work. It is a reading of the script's text, so it warns and never refuses."""
    if not options.checkpoint_dir:
        return "a restart runs the same command again: no --checkpoint-dir is given" if options.max_restarts else None
    way = _way(options, command, script)
    return f"resumes from this job's newest complete checkpoint in {options.checkpoint_dir}{way}"


def framework_call(script: str) -> str:
    """The call that the probe will pass a checkpoint to, as far as the script's text shows one."""
    trainer = re.search(r"\b(?:transformers|trl)\b", script) and re.search(r"Trainer\b", script)
    return "Trainer.train" if trainer else "Lightning's fit" if "lightning" in script and "Fabric" not in script else ""


def _way(options: Options, command: Sequence[str], script: str) -> str:
    hooked = framework_call(script)
    if options.resume_arg:
        shell = len(command) > 2 and os.path.basename(command[0]) in ("sh", "bash", "zsh") and "-c" in command[1:3]
        if shell and not re.search(r"\$\{?[@*0-9]", " ".join(command)):
            return ", but WARNING: a shell's -c drops --resume-arg; use $SUPERVISE_CHECKPOINT in its text"
        return f", by appending {options.resume_arg}"
    if "SUPERVISE_CHECKPOINT" in script or any("SUPERVISE_CHECKPOINT" in word for word in command):
        return ", through SUPERVISE_CHECKPOINT"
    if hooked and not options.no_probe:
        return f", by passing it to {hooked}"
    if re.search(r"load_state\(|load_checkpoint\(|torch\.load\(|dcp\.load\(|resume_from_checkpoint|ckpt_path", script):
        return ", if the script finds it by itself; if it has a flag for that, add --resume-arg '--FLAG {checkpoint}'"
    if not script:
        own = "the job" if options.no_probe else "Trainer and Lightning get it by themselves; any other job"
        return f": {own} needs --resume-arg or must read SUPERVISE_CHECKPOINT"
    format = "accelerate" if "save_state(" in script else ""
    return f", but WARNING: the script shows no way to load one, so a resume may be refused. {remedy(options, format)}"


def remedy(options: Options, format: str) -> str:
    """How to make a script go on from a checkpoint of this format."""
    if format in HOOKED_FORMATS:
        call = "trainer.train(resume_from_checkpoint=" if format == "trainer" else "trainer.fit(..., ckpt_path="
        probe = "Leave out --no-probe, or call" if options.no_probe else "Call"
        return f'{probe} {call}os.environ.get("SUPERVISE_CHECKPOINT")).'
    if options.resume_arg:
        return f"Make the script load what {options.resume_arg} names, and go on from its step."
    if format == "accelerate":
        return (
            'Call accelerator.load_state(os.environ["SUPERVISE_CHECKPOINT"]) when that is set, and skip the steps done.'
        )
    return "Load the path in SUPERVISE_CHECKPOINT when that is set, or name the script's flag with --resume-arg."
