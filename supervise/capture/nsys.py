"""Ends this job's Nsight Systems sessions, so that their reports outlive the stop. It never signals nsys."""

import functools
import glob
import os
import socket
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from supervise import log
from supervise.model.capture import Process
from supervise.model.durations import format_duration
from supervise.parse import nsys as text
from supervise.parse.masking import mask
from supervise.system.deadline import Pending
from supervise.system.helpers import find_program, run_helper
from supervise.system.procfs import is_running, written_since_start

SESSION = "NSYS_PROFILING_SESSION_ID"
REPORT_TIMEOUT = 180.0
POLL_SECONDS = 0.2
REPORT_MAGIC = b"NVIDIA Tegra Profiler Report"
WRITING_STATES = ("Generation", "Importation")


class Profiler(NamedTuple):
    """One `nsys profile`, or a session whose nsys is not in sight."""

    process: Process
    session: str | None


class SessionResult(NamedTuple):
    """The reports that one session left, or why there are none."""

    reports: Sequence[Path] = ()
    reused_name: bool = False  # the next run of the same command would write to the same path
    problem: str = ""


def under_nsys(processes: Sequence[Process]) -> bool:
    return any(SESSION in process.environment or is_profiler(process) for process in processes)


def is_profiler(process: Process) -> bool:
    return text.find_nsys(process.command) == 0


def command_warnings(command: Sequence[str]) -> list[str]:
    return [mask(warning) for warning in text.warn_about(command)]


def end_sessions(
    processes: Sequence[Process],
    attempt: int | None,
    within: float = REPORT_TIMEOUT,
    pause: Callable[[float], None] = time.sleep,
    hurry: Callable[[], bool] = lambda: False,
) -> list[str]:
    """Stop each collection and wait for its report. `processes` should include profilers that have exited.

    With an `attempt`, a report that a restart would overwrite gets that number in its name. `hurry()` ends the wait.
    """
    import psutil  # here and below: 20 ms that the launch need not wait for

    profilers = _find_profilers(processes)
    if any(is_running(profiler.process) for profiler in profilers):
        log.info(f"Waiting up to {format_duration(within)} for nsys to write {len(profilers)} report(s).")
    deadline = time.monotonic() + within
    pending = [Pending(functools.partial(_finish, profiler, deadline)) for profiler in profilers]
    while not all(finishing.done for finishing in pending) and time.monotonic() < deadline + 2 and not hurry():
        pause(POLL_SECONDS)
    reports: dict[Path, bool] = {}
    for profiler, finishing in zip(profilers, pending, strict=True):
        try:
            outcome = finishing.result(0) if finishing.done else SessionResult(problem="the wait for it was cut short")
        except (OSError, psutil.Error) as error:
            outcome = SessionResult(problem=str(error))
        if not outcome.reports:
            log.info(f"nsys (pid {profiler.process.pid}) left no report: {outcome.problem or 'none was found'}.")
        reports |= dict.fromkeys(outcome.reports, outcome.reused_name)
    paths = [
        str(_set_aside(path, attempt) if reused and attempt is not None else path) for path, reused in reports.items()
    ]
    if paths:
        log.info(f"nsys reports: {', '.join(sorted(paths))}")
    return sorted(paths)


def wait_for_reports(processes: Sequence[Process]) -> list[str]:
    """For a job that ended by itself. Nothing follows it, so the reports keep their names."""
    return end_sessions(processes, None)


def _find_profilers(processes: Sequence[Process]) -> list[Profiler]:
    by_pid = {process.pid: process for process in processes}
    found = {process.pid: Profiler(process, None) for process in processes if is_profiler(process)}
    strays = {}
    for process in processes:
        session = process.environment.get(SESSION)
        # A session that supervise itself runs in is its user's to end.
        if not session or session == os.environ.get(SESSION) or not is_running(process):
            continue
        owner, hops = by_pid.get(process.parent), 0
        while owner and owner.pid not in found and hops < len(by_pid):
            owner, hops = by_pid.get(owner.parent), hops + 1
        if owner and owner.pid in found:
            found[owner.pid] = Profiler(owner, session)
        else:
            strays[session] = Profiler(process, session)
    taken = {profiler.session for profiler in found.values()}
    return [*found.values(), *(stray for session, stray in strays.items() if session not in taken)]


def _finish(profiler: Profiler, deadline: float) -> SessionResult:
    process = profiler.process
    program, folder, environment = _surroundings(process)
    said = problem = ""
    if is_running(process):
        # Unless told otherwise, nsys names a session after its own pid.
        session = profiler.session or f"profile-{process.pid}"
        stop = run_helper([program, "stop", f"--session={session}"], deadline - time.monotonic(), env=environment)
        said = stop.stdout.decode(errors="replace")
        if stop.code != 0:
            problem = " ".join(stop.stderr.split())[-200:].rstrip(".")
        while not text.generated_reports(said) and _is_writing(process, session, program, environment):
            if time.monotonic() > deadline:
                return SessionResult(
                    problem="it was still writing when time ran out; `nsys import` may read its .qdstrm"
                )
            time.sleep(POLL_SECONDS)
    paths = [Path(path) for path in text.generated_reports(said)]
    if not is_profiler(process):
        return SessionResult(list(filter(is_report, paths)), True, problem)
    parts = text.expand_pattern(text.output_pattern(process.command), environment, socket.gethostname())
    if not paths:
        matches = glob.glob("[!/]*".join(map(glob.escape, parts)), root_dir=folder)
        paths = [Path(folder, match) for match in matches if written_since_start(Path(folder, match), process)]
    return SessionResult(list(filter(is_report, paths)), len(parts) == 1, problem)


def _surroundings(process: Process) -> tuple[str, str, dict[str, str]]:
    """Its program, folder and environment: only the same nsys with the same TMPDIR finds the session."""
    import psutil

    if is_profiler(process) and is_running(process):
        with log.suppress(psutil.Error):
            live = psutil.Process(process.pid)
            return live.exe(), live.cwd(), {**live.environ(), "PYTHONPATH": ""}
    environment = {**os.environ, **({} if SESSION in process.environment else process.environment)}
    return find_program("nsys") or "nsys", os.getcwd(), environment


def _is_writing(process: Process, session: str, program: str, environment: dict[str, str]) -> bool:
    """It refuses a stop while it writes of its own accord: the job has ended, or the launcher has signalled it."""
    if not is_running(process):
        return False
    listing = run_helper([program, "sessions", "list"], 10, env=environment)
    state = text.session_states(listing.stdout.decode(errors="replace")).get(session)
    if state is None:
        return is_profiler(process) and not _runs_a_program(process)  # its exports follow the session's end
    return state.endswith(WRITING_STATES)


def _runs_a_program(process: Process) -> bool:
    import psutil

    with log.suppress(psutil.Error):
        below = psutil.Process(process.pid).children(recursive=True)
        return any(not child.name().startswith("nsys") and SESSION in child.environ() for child in below)
    return False


def is_report(path: Path) -> bool:
    """nsys can exit 0 and leave nothing, or an empty file."""
    with log.suppress(OSError), open(path, "rb") as file:
        return file.read(len(REPORT_MAGIC)) == REPORT_MAGIC
    return False


def _set_aside(report: Path, attempt: int) -> Path:
    """Rename it and its export, over nothing."""
    kept, serial = report.with_name(f"{report.stem}.attempt-{attempt}{report.suffix}"), 1
    while kept.exists():
        serial += 1
        kept = report.with_name(f"{report.stem}.attempt-{attempt}-{serial}{report.suffix}")
    try:
        report.rename(kept)
    except OSError as error:
        log.info(f"{report} cannot be renamed ({error.strerror}); a restart may overwrite it.")
        return report
    with log.suppress(OSError):
        if not kept.with_suffix(".sqlite").exists():
            report.with_suffix(".sqlite").rename(kept.with_suffix(".sqlite"))
    return kept
