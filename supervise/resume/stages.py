"""Answers Trainer and Lightning, which ask for their checkpoint just before they load it.

Only then is it known where they save. A script may train several models: each is a stage, with checkpoints of its own.
"""

import os
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from supervise import log
from supervise.checkpoints.choosing import Choice
from supervise.checkpoints.contents import State
from supervise.checkpoints.lineage import Lineage
from supervise.checkpoints.ownership import is_named_per_launch, same_but_for_the_launch
from supervise.errors import SuperviseError
from supervise.resume.saves import RunSaves

_ONE_FOLDER_EACH = "Give each model a folder of its own."


class Question(msgspec.Struct, frozen=True):
    """What a framework asks just before it loads."""

    framework: str
    folders: tuple[str, ...]  # for its checkpoints
    saves: bool = True
    rank: int = 0
    script: int = 0  # the pid of the process that runs the script
    launch: int = 0  # how often the launcher has restarted its ranks
    per_launch: bool = False  # a logger has named the folders
    new_model: bool = False  # it is not the one that this process asked about last
    says: str | bool | None = None  # the script's own path, or False


class StageAnswer(NamedTuple):
    """The checkpoint for one stage."""

    choice: Choice = Choice()
    stands: bool = False  # what the script says is left as it is


class Stages:
    """For one attempt. It reads the filesystem, so it may block."""

    def __init__(self, saves: RunSaves, agreed: Choice) -> None:
        self.latest: tuple[str, ...] = ()  # the folders of the stage that asked last
        self._saves = saves
        self._agreed = agreed
        self._launch = 0
        self._asked: dict[int, list[Question]] = {}  # by rank
        self._answers: dict[int, tuple[StageAnswer, set[int]]] = {}  # by stage, with the ranks that have had it

    def answer(self, question: Question) -> tuple[StageAnswer, bool]:
        """And whether this rank is the first to have it. Raises SuperviseError rather than let it start unsafely."""
        if question.launch > self._launch:
            self._launch, self._asked, self._answers = question.launch, {}, {}
        asked = self._asked.setdefault(question.rank, [])
        stage = next((stage for stage, one in enumerate(asked) if one.folders == question.folders), len(asked))
        if stage < len(asked) and asked[stage].script == question.script:
            if question.new_model:
                self._note_reuse(question, self._answers[stage][0])
            return StageAnswer(stands=True), False
        asked[stage:] = [question]
        answer, served = self._answers.get(stage, (StageAnswer(), {question.rank}))
        if is_first := question.rank in served:  # or a wrapper has started the script again
            answer, served = self._decide(question, stage, again=stage in self._answers or self._launch > 0), set()
        self._answers[stage] = answer, served | {question.rank}
        return answer, is_first

    def _note_reuse(self, question: Question, first: StageAnswer) -> None:
        """As in k-fold training with one output folder: its checkpoints no longer show whose they are."""
        saves, known = self._saves, self._saves.lineage.reused
        if not question.saves or not (
            new := [one for one in map(saves.relative, question.folders) if one not in known]
        ):
            return
        saves.update(replace(saves.lineage, reused=(*known, *new)))
        given = first.choice.chosen if not first.stands and first.choice.saved_at < saves.lineage.began else None
        doubt = f" The first went on from {given.path}, which may have been another's." if given else ""
        log.info(
            f"WARNING: {question.framework} trains a second model in {question.folders[0]}, so the job cannot be"
            f" resumed from there.{doubt} {_ONE_FOLDER_EACH}"
        )

    def _decide(self, question: Question, stage: int, again: bool) -> StageAnswer:
        saves = self._saves
        own = [saves.relative(folder) for folder in question.folders]
        if own and question.saves and all(map(os.path.isabs, own)):
            saves.warn_of(f"{question.framework} saves in {own[0]}", "a restart goes on from there")
        says = saves.relative(question.says) if isinstance(question.says, str) else None
        echoes = self._agreed.chosen is not None and says == self._agreed.chosen.path  # what we have handed over
        stage, folders = self._folders_of(question, stage, own, echoes)
        self.latest = tuple(folders)
        saves.update(saves.lineage.with_stage(stage, own))
        choice = self._choose(Lineage(self.latest, declined=saves.lineage.declined), again) if folders else Choice()
        agrees = echoes or (choice.chosen is not None and says == choice.chosen.path)
        if question.says is not None and not agrees and self._lets_it_stand(question, says, own, choice):
            return StageAnswer(Choice() if says is None else saves.read(says), stands=True)
        if choice.refusal:
            raise SuperviseError(
                f"Will not start from {saves.absolute(folders[0])}: {choice.refusal[0]}", choice.refusal[1]
            )
        if choice.chosen and set(folders) & set(saves.lineage.reused):
            raise SuperviseError(
                f"The script trains several models in {question.folders[0]}, so {choice.chosen.path} may be any one's.",
                f"{_ONE_FOLDER_EACH} To start anew, move its checkpoints away.",
            )
        if choice.chosen:
            saves.update(saves.lineage.with_stage(stage, folders))
        elif own:
            self._begin_from_scratch(question, stage, own)
        return StageAnswer(choice)

    def _folders_of(self, question: Question, stage: int, own: list[str], echoes: bool) -> tuple[int, list[str]]:
        """Where its checkpoints may be: its own folders, and those that it had in earlier attempts."""
        stages, saves = self._saves.lineage.stages, self._saves
        # A script that skips what it has finished comes to a stage sooner than it did before.
        stage = next((index for index, folders in enumerate(stages) if set(own) & set(folders)), stage)
        earlier = list(stages[stage]) if stage < len(stages) else []
        alike = any(same_but_for_the_launch(one, other) for one in own for other in earlier)
        if own and earlier and not alike and not question.per_launch:
            if chosen := saves.choose(Lineage(tuple(earlier))).chosen:
                raise SuperviseError(
                    f"{question.framework} saved {saves.absolute(chosen.path)} in an earlier attempt, and now saves in"
                    f" {question.folders[0]}: that may be the same model, or the next.",
                    "Have the script use one folder for each model, whatever the launch.",
                )
            earlier = []
        # With a new folder at each launch, --checkpoint-dir can only mean the folder of the one to go on from.
        new = question.per_launch or any(is_named_per_launch(name) for folder in own for name in folder.split("/"))
        named = [""] if stage == 0 and (new or echoes) and all(map(os.path.isabs, own)) else []
        return stage, list(dict.fromkeys([*own, *earlier, *named]))

    def _choose(self, lineage: Lineage, again: bool) -> Choice:
        """What the nodes have agreed on holds, as each disk may have only some of its shards."""
        agreed = self._agreed.chosen
        if agreed and not again and self._saves.is_in(agreed.path, lineage.folders):
            return self._agreed
        return self._saves.choose(lineage)

    def _lets_it_stand(self, question: Question, path: str | None, own: list[str], choice: Choice) -> bool:
        """On a first start the script decides. From then on, what it has saved since is newer than its word."""
        saves, says = self._saves, question.says
        if any(one.path == path and one.state == "torn" for one in choice.passed_over):
            return False
        if path and choice.chosen and (named := saves.judge(path)) and named.state is State.TORN:
            log.info(f"{says} is torn ({named.reason}), so it is not used.")
            return False
        if not own or not self._has_declined(own):
            declined = {folder: saves.last_save_in(folder) for folder in own}
            saves.update(replace(saves.lineage, declined=saves.lineage.declined | declined))
            if choice.chosen:
                told = f"go on from {says}" if says else "start from scratch"
                log.info(f"the script tells {question.framework} to {told}, so {choice.chosen.path} is not used.")
            return True
        if choice.refusal:
            return False
        return choice.chosen is None or (path is not None and saves.last_save_in(path) > choice.saved_at)

    def _has_declined(self, own: list[str]) -> bool:
        lineage = self._saves.lineage
        return any(folder in lineage.declined for stage in lineage.stages if own[0] in stage for folder in stage)

    def _begin_from_scratch(self, question: Question, stage: int, own: list[str]) -> None:
        saves = self._saves
        for file, lineage in saves.unfinished_runs:
            earlier = Lineage(lineage.stages[stage], declined=lineage.declined) if stage < len(lineage.stages) else None
            if earlier and earlier.folders and (chosen := saves.choose(earlier).chosen):
                left = saves.absolute(chosen.path)
                raise SuperviseError(
                    f"An earlier run of this very command did not finish, and left {left}. {question.framework} now"
                    f" saves in {question.folders[0]}, and would start from scratch.",
                    f"To go on, give --checkpoint-dir {os.path.dirname(left)}. To start anew, delete {file}.",
                )
        others = self._agreed.not_ours or ((self._agreed.chosen.path,) if self._agreed.chosen else ())
        if others and stage == 0 and (self._agreed.chosen or self._agreed.awaits_framework):
            log.info(
                f"{question.framework} saves in {question.folders[0]}, which has no checkpoint: starting from scratch."
                f" Not this job's: {', '.join(others[:3])}."
            )
