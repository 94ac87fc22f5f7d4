"""Which of the saves under --checkpoint-dir are this job's. No I/O.

A save's *home* is the folder that tells one job's saves from another's: `expA` for `expA/checkpoints/step-20.pt`, and
"" for a save that has only such names as `checkpoints` above it. Paths count from the checkpoint directory.

A run that has saved, or been given a checkpoint, knows its homes. A first start goes by the names in its command and
its scripts. Trainer and Lightning need neither: they say where they save, just before they load.
"""

import os
import re
from collections.abc import Sequence
from typing import NamedTuple

from supervise.checkpoints import names
from supervise.checkpoints.choosing import Choice, choose
from supervise.checkpoints.contents import State
from supervise.checkpoints.handover import HOOKED_FORMATS
from supervise.checkpoints.judging import Judged
from supervise.checkpoints.lineage import Lineage

_INPUT_FLAG = re.compile(r"init|pretrain|model.?name|model.?path|base|teacher|load|resume|data|cache|from|ref", re.I)
_OUTPUT_FLAG = re.compile(r"out|save|ckpt|checkpoint|work|exp|run|root|result", re.I)
_WORD = re.compile(r"[\w.+-]+")


def home_of(path: str) -> str:
    *folders, name = path.split("/")
    if folders and names.numbers_in(name).number is None and names.names_a_save(folders[-1]):
        folders.pop()  # step_20/state.pt
    while folders and names.is_generic_folder(folders[-1]):
        folders.pop()
    return "/".join(folders)


def lies_in(path: str, folder: str) -> bool:
    """In that folder, and not in another job's below it."""
    prefix = f"{folder}/" if folder else ""
    return (
        os.path.isabs(path) == os.path.isabs(folder)
        and f"{path}/".startswith(prefix)
        and not home_of(path[len(prefix) :])
    )


def is_named_per_launch(name: str) -> bool:
    """Lightning's `version_3`, or a name with a date, a time or a job's id in it."""
    return bool(re.fullmatch(r"version_\d+", name)) or len(re.sub(r"\D", "", name)) >= 6


def same_but_for_the_launch(one: str, other: str) -> bool:
    ones, others = one.split("/"), other.split("/")
    pairs = zip(ones, others, strict=False)
    return len(ones) == len(others) and all(
        a == b or is_named_per_launch(a) and is_named_per_launch(b) for a, b in pairs
    )


class Hints(NamedTuple):
    """What the command and its scripts say of the job's folders."""

    outputs: tuple[str, ...] = ()  # the homes that the command names
    in_command: frozenset[str] = frozenset()
    in_scripts: frozenset[str] = frozenset()


def read_hints(command: Sequence[str], script: str, root: str, folder: str) -> Hints:
    """`folder` is the one that the command's paths count from."""
    words = [piece for word in command for piece in word.split()]  # a shell's -c holds a whole command
    outputs, said = [], set()
    for before, word in zip(("", *words), words, strict=False):
        flag, _, value = word.rpartition("=")
        flag = flag or (before if before.startswith("-") and "=" not in before else "")
        if word.startswith("-") and word == value or _INPUT_FLAG.search(flag):
            continue
        said.update(_WORD.findall(value))
        path = os.path.relpath(os.path.join(folder, value.strip("'\"") or "."), root)
        is_folder = not names.is_state_file(path) and not names.is_log(path)
        if is_folder and not path.startswith(".") and (_OUTPUT_FLAG.search(flag) or (not flag and "/" in value)):
            outputs.append(home_of(f"{path}/0"))
    return Hints(tuple(filter(None, outputs)), frozenset(said), frozenset(_WORD.findall(script)))


class Owner(NamedTuple):
    lineage: Lineage = Lineage()
    hints: Hints = Hints()
    hooked: bool = False  # the probe will hear from Trainer and Lightning
    is_framework: bool = False  # the script's text shows one of them

    def may_own(self, path: str) -> bool:
        if self.lineage.folders:
            return any(lies_in(path, folder) for folder in self.lineage.folders)
        home, hints = home_of(path), self.hints
        if hints.outputs:
            return home in hints.outputs
        return home not in self.lineage.strangers and _is_named(home, hints.in_command | hints.in_scripts)

    def choose(self, own: Sequence[Judged], others: Sequence[Judged]) -> Choice:
        """Both are newest first. `others` matter only to a run that does not know its homes."""
        own = [one for one in own if not self.lineage.has_declined(one.path, one.contents.begun)]
        if self.lineage.folders:
            return choose(own)
        saves, foreign = _related(own), _related(others)
        if len(homes := {home_of(one.path) for one in saves}) > 1:
            fullest = max(one.fullness for one in saves)
            homes = {home_of(one.path) for one in saves if one.fullness == fullest}
            homes = {home for home in homes if home and _is_named(home, self.hints.in_command)} or homes
            saves = [one for one in saves if home_of(one.path) in homes]
        if len(homes) > 1 or _has_rival_series(saves := self._by_name(saves)):
            return self._undecided(saves, saves)
        if saves:
            return choose(saves)
        return (
            self._undecided(foreign, [one for one in foreign if self._could_be_ours(one)]) if foreign else choose(own)
        )

    def _by_name(self, saves: list[Judged]) -> list[Judged]:
        """Of several jobs' files in one folder, those that the command names."""
        said = {word for text in self.hints.in_command for word in names.own_words(text)}
        named = [one for one in saves if (words := _label(one)) and said.issuperset(words)]
        return [one for one in saves if one in named or not _label(one)] if named else saves

    def _could_be_ours(self, save: Judged) -> bool:
        home = home_of(save.path)
        if home in self.lineage.strangers:
            return False
        return (
            not self.hints.outputs
            or _is_named(home, self.hints.in_scripts)
            or any(map(home.startswith, self.hints.outputs))
        )

    def _undecided(self, saves: Sequence[Judged], doubtful: Sequence[Judged]) -> Choice:
        newest = {(home_of(one.path), _label(one)): one.path for one in reversed(saves)}
        listed = tuple(one.path for one in saves if one.path in newest.values())
        left_to_framework = self.hooked and (
            self.is_framework or all(one.contents.format in HOOKED_FORMATS for one in doubtful)
        )
        if left_to_framework or not doubtful:
            return Choice(not_ours=listed, awaits_framework=bool(doubtful))
        return Choice(
            refusal=(
                f"nothing shows which checkpoint, if any, is this job's: {', '.join(listed[:5])}. Nothing was moved.",
                "Give --checkpoint-dir a folder that holds only this job's, or a new one to start from scratch.",
            )
        )


def _related(judged: Sequence[Judged]) -> list[Judged]:
    return [one for one in judged if one.state is not State.UNRELATED]


def _is_named(home: str, words: frozenset[str]) -> bool:
    return all(name in words or names.is_generic_folder(name) for name in home.split("/") if name)


def _label(save: Judged) -> tuple[str, ...]:
    return tuple(word for name in save.path[len(home_of(save.path)) :].split("/") for word in names.own_words(name))


def _has_rival_series(saves: Sequence[Judged]) -> bool:
    """`bert_step_100.pt` beside `gpt_step_50.pt`. A generator and a discriminator are at one step."""
    fullest = max((one.fullness for one in saves), default=0)
    newest = {_label(one): one for one in reversed(saves) if one.fullness == fullest and one.state is State.COMPLETE}
    return len({one.contents.step for label, one in newest.items() if label}) > 1
