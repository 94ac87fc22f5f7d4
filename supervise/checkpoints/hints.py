"""What a command and its scripts say of the job's checkpoints, before it has saved any. No I/O."""

import os
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from supervise.checkpoints import names

# Each is matched against the whole words of a flag: `--output_prefix` is no `ref`.
_INPUT = re.compile(
    r"\b(?:init\w*|pretrain\w*|model (?:name|path)|base|teacher|load\w*|resume|data\w*|cache|from|ref|reference)\b"
)
_OUTPUT = re.compile(
    r"\b(?:out|output|save|saved|ckpt|checkpoint|work|exp|experiment|run|root|result)s?(?:dir|path)?\b"
)
_NAME = re.compile(r"\b(?:name|id|tag|exp|experiment|run|model|arch|net|backbone|seed|fold|trial)$")
_RESUME = re.compile(r"\b(?:resume|restore|continue)\b")
_WORD = re.compile(r"[\w.+-]+")
_NUMBER = re.compile(r"[-+]?[\d.]+(?:e-?\d+)?")
_PATH = re.compile(r"(?<![\w./+{}$-])[\w.+-]{0,200}/[\w./+-]{1,400}(?![\w./+{$%-])")
_FILE_NAME_WORD = re.compile(r"(?<![a-z])[a-z]{3,40}(?=\d{0,9}(?:[-_{]|\.(?:pt|ckpt|tar)))")


class Hints(NamedTuple):
    """Folders count from the checkpoint directory."""

    outputs: tuple[str, ...] = ()  # the folders that the command tells the job to write in
    default_outputs: tuple[str, ...] = ()  # those that its scripts spell out, unless the command names the run
    in_command: frozenset[str] = frozenset()
    in_scripts: frozenset[str] = frozenset()
    job_names: tuple[frozenset[str], ...] = ()  # the words of each of `--model bert-base`, `--seed 1` and the like
    in_file_names: frozenset[str] = frozenset()  # words with which the scripts may build one


def read_hints(command: Sequence[str], script: str, root: str, folder: str) -> Hints:
    """`folder` is the one that the command's paths count from."""

    def inside(value: str) -> list[str]:
        path = os.path.relpath(os.path.join(folder, value.strip("'\"") or "."), root)
        is_folder = not names.is_state_file(path) and not names.is_log(path) and not _NUMBER.fullmatch(value)
        return [path] if is_folder and not path.startswith(".") else []

    outputs, said, job_names = [], set(), []
    for flag, value in _arguments(command):
        if _INPUT.search(flag):
            continue
        numbered = flag.rpartition(" ")[2] + value if value.isdigit() else value
        said.update(_WORD.findall(f"{value} {numbered}"))
        if _OUTPUT.search(flag) or (not flag and "/" in value):
            outputs += inside(value)
        if _NAME.search(flag):
            job_names.append(frozenset(names.own_words(numbered)))
    defaults = []
    for line in script.splitlines() if not job_names else ():
        for path in _PATH.finditer(line, 0, 1000):
            key = _words_of(line[: path.start()])
            if _OUTPUT.search(key) and not _INPUT.search(key):
                defaults += inside(os.path.dirname(path[0]) if names.is_state_file(path[0]) else path[0])
    in_scripts, in_file_names = frozenset(_WORD.findall(script)), frozenset(_FILE_NAME_WORD.findall(script.lower()))
    return Hints(tuple(outputs), tuple(defaults), frozenset(said), in_scripts, tuple(job_names), in_file_names)


def saves_in_command(command: Sequence[str]) -> Iterator[tuple[str, bool]]:
    """Each value that is named like a checkpoint, and whether its flag says to resume from it."""
    for flag, value in _arguments(command):
        if names.is_state_file(value) or names.names_a_save(os.path.basename(value.rstrip("/"))):
            yield value, bool(_RESUME.search(flag))


def _arguments(command: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Each value, after the words of its flag."""
    words = [piece for word in command for piece in word.split()]  # a shell's -c holds a whole command
    for before, word in zip(("", *words), words, strict=False):
        flag, _, value = word.rpartition("=")
        if flag or not word.startswith("-"):
            yield _words_of(flag or (before if before.startswith("-") and "=" not in before else "")), value


def _words_of(text: str) -> str:
    return " ".join(re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", text)).lower()
