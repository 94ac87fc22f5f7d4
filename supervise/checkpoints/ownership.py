"""Which of the saves under --checkpoint-dir are this job's. No I/O.

A save's *home* is the folder that tells one job's saves from another's: `expA` for `expA/checkpoints/step-20.pt`, and
"" for a save that has only such names as `checkpoints` above it. Paths count from the checkpoint directory.

A run that has saved, or been given a checkpoint, knows its homes. A first start goes by the names in its command and
its scripts. Trainer and Lightning need neither: they say where they save, just before they load.
"""

import itertools
import os
import re
from collections.abc import Sequence
from typing import NamedTuple

from supervise.checkpoints import names
from supervise.checkpoints.choosing import Choice, choose
from supervise.checkpoints.contents import State
from supervise.checkpoints.handover import HOOKED_FORMATS
from supervise.checkpoints.hints import Hints
from supervise.checkpoints.judging import Fullness, Judged
from supervise.checkpoints.lineage import Lineage


def home_of(path: str, outputs: Sequence[str] = ()) -> str:
    """A folder that the command gives for output is a home whatever its name: `rank16`, `epochs_50`."""
    for output in sorted(outputs, key=len, reverse=True):
        if is_below(path, output):
            return os.path.normpath(os.path.join(output, home_of(path[len(output) + 1 :])))
    *folders, name = path.split("/")
    if folders and names.numbers_in(name).number is None and names.names_a_save(folders[-1]):
        folders.pop()  # step_20/state.pt
    while folders and names.is_generic_folder(folders[-1]):
        folders.pop()
    return "/".join(folders)


def label_of(path: str) -> str:
    """What tells one job's files from another's in one folder: `bert` for `bert_step_20.pt`."""
    return " ".join(word for name in path[len(home_of(path)) :].split("/") for word in names.own_words(name))


def is_below(path: str, folder: str) -> bool:
    return f"{path}/".startswith(f"{folder}/")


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


class Owner(NamedTuple):
    """Tells a job's own checkpoints from others, by where it has saved and what its command says."""

    lineage: Lineage = Lineage()
    hints: Hints = Hints()
    hooked: bool = False  # the probe will hear from Trainer and Lightning
    is_framework: bool = False  # the script's text shows one of them

    def may_own(self, path: str) -> bool:
        if self.lineage.folders:
            return any(lies_in(path, folder) for folder in self.lineage.folders)
        home, hints = self.home_of(path), self.hints
        if hints.outputs:
            return any(is_below(home, out) and _is_named(home[len(out) :], hints.in_command) for out in hints.outputs)
        is_default = any(lies_in(path, output) for output in hints.default_outputs)
        return home not in self.lineage.strangers and (is_default or _is_named(home, hints.in_command))

    def home_of(self, path: str) -> str:
        return home_of(path, self.hints.outputs)

    def choose(self, own: Sequence[Judged], others: Sequence[Judged]) -> Choice:
        """Both are newest first. `others` matter only to a run that does not know its homes."""
        own = [one for one in own if not self.lineage.has_declined(one.path, one.contents.begun)]
        if labels := self.lineage.labels:
            return choose([one for one in own if one.fullness < Fullness.FULL or label_of(one.path) in ("", *labels)])
        if self.lineage.folders:
            return choose(self._by_name(own))
        misnamed = [one for one in _related(own) if self._is_misnamed(one)]
        saves, foreign = [one for one in _related(own) if one not in misnamed], _related(others)
        if not saves and (stepped := self._in_folders_named_for_steps(foreign)):
            return choose(stepped)
        if len(homes := {self.home_of(one.path) for one in saves}) > 1:
            fullest = max(one.fullness for one in saves)
            homes = {self.home_of(one.path) for one in saves if one.fullness == fullest}
            homes = {home for home in homes if home and _is_named(home, self.hints.in_command)} or homes
            saves = [one for one in saves if self.home_of(one.path) in homes]
        if len(homes) > 1 or _has_rival_series(saves := self._by_name(saves)):
            return self._undecided(saves, saves)
        if saves:
            return choose(saves)
        if foreign or misnamed:
            doubtful = [*filter(self._could_be_ours, foreign), *itertools.filterfalse(self._is_other_variant, misnamed)]
            return self._undecided([*foreign, *misnamed], doubtful)
        return choose(own)

    def _in_folders_named_for_steps(self, saves: Sequence[Judged]) -> list[Judged]:
        """`model_20/state.pt` is a save, and no other job's folder, if it holds step 20."""
        series = {
            names.series_of(one.path)
            for one in saves
            if one.contents.exact
            and (home := home_of(one.path))
            and names.numbers_in(os.path.basename(home)).number == one.contents.step
            and self.may_own(os.path.join(os.path.dirname(home), "0"))
        }
        return [one for one in saves if {names.series_of(one.path)} == series]

    def _unexplained(self, save: Judged) -> set[str]:
        """The words of its label that the command does not say."""
        said = {word for text in self.hints.in_command for word in names.own_words(text)}
        return set(label_of(save.path).split()) - said

    def _by_name(self, saves: list[Judged]) -> list[Judged]:
        """Of several jobs' files in one folder, those that the command names."""
        named = [one for one in saves if not self._unexplained(one)]
        return named if any(label_of(one.path) for one in named) else saves

    def _is_misnamed(self, save: Judged) -> bool:
        """`llama_step_90.pt`, for a command that says `--model bert`."""
        label, job_names = set(label_of(save.path).split()), [words for words in self.hints.job_names if words]
        is_strange = bool(self._unexplained(save) - self.hints.in_file_names)
        plain_names = [words for words in job_names if not any(map(names.variant_kind, words))]
        return self._is_other_variant(save) or (
            is_strange and bool(plain_names) and not any(words <= label for words in plain_names)
        )

    def _is_other_variant(self, save: Judged) -> bool:
        """`ckpt_seed2.pt`, for a command that says `--seed 1`."""
        given = {names.variant_kind(word) for words in self.hints.job_names for word in words} - {""}
        return any(names.variant_kind(word) in given for word in self._unexplained(save))

    def _could_be_ours(self, save: Judged) -> bool:
        home, hints = self.home_of(save.path), self.hints
        if home in self.lineage.strangers:
            return False
        if not hints.outputs or any(is_below(home, output) for output in hints.outputs):
            return True
        # Beside the output folder, and named like it, is another run of a sweep.
        is_sibling = any(names.series_of(save.path).startswith(f"{names.series_of(out)}/") for out in hints.outputs)
        return not is_sibling and _is_named(home, hints.in_command | hints.in_scripts)

    def _undecided(self, saves: Sequence[Judged], doubtful: Sequence[Judged]) -> Choice:
        newest = {(self.home_of(one.path), label_of(one.path)): one.path for one in reversed(saves)}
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


def _has_rival_series(saves: Sequence[Judged]) -> bool:
    """`bert_step_100.pt` beside `gpt_step_50.pt`. A generator and a discriminator are at one step."""
    fullest = max((one.fullness for one in saves), default=0)
    newest = {
        label_of(one.path): one for one in reversed(saves) if one.fullness == fullest and one.state is State.COMPLETE
    }
    return len({one.contents.step for label, one in newest.items() if label}) > 1
