"""The watchdog process: sets the parts up, runs, and clears up however that ends."""

import contextlib
import os
import signal
import socket
import traceback
from collections.abc import Callable, Sequence

from supervise.cluster.join import join_crew
from supervise.config import Options
from supervise.errors import EXIT_SIGNAL_BASE, SuperviseError
from supervise.gpu.watch import GpuWatch
from supervise.model.decision import signal_ending
from supervise.monitor.status import Outlets
from supervise.parse.masking import learn_secrets, mask, printable
from supervise.platforms.detect import detect
from supervise.resume.resumer import Resumer
from supervise.rundir.directory import RunDirectory
from supervise.runtime.history import History
from supervise.runtime.job import Job
from supervise.runtime.parts import Parts
from supervise.runtime.run import run
from supervise.system.guardian import STOP_SIGNALS
from supervise.system.link import GuardianGone, Link
from supervise.system.linux import keep_heap_small


def watch(options: Options, command: Sequence[str], connection: socket.socket, guardian: int, address: str) -> None:
    keep_heap_small()
    link = Link(connection)
    job = Job(link, guardian, address)
    learn_secrets(os.environ, [*command, f"--notify={options.notify or ''}"])

    def say(text: str) -> None:
        link.say("\n".join(map(printable, mask(text).split("\n"))))

    try:
        with contextlib.ExitStack() as closing:
            exit_code = _run_guarded(_set_up(options, command, job, say, closing), link)
    except SuperviseError as error:
        say(str(error))
        exit_code = error.exit_code
    except Exception:  # leave without a last word, and the guardian lets the job run on
        say(f"a fault in supervise itself; please report it:\n{traceback.format_exc().rstrip()}")
        link.flush()
        return
    link.finish(exit_code)


def _set_up(
    options: Options, command: Sequence[str], job: Job, say: Callable[[str], None], closing: contextlib.ExitStack
) -> Parts:
    platform = detect(options, command, os.environ, say)
    secret = {"SUPERVISE_SECRET": platform.secret} if platform.secret else {}
    crew = join_crew(platform.topology, options, {**os.environ, **secret}, say)
    closing.callback(crew.close)
    resumer = Resumer(options, platform.command, crew, say, platform.topology.nnodes)
    directory = closing.enter_context(
        contextlib.closing(RunDirectory(options, platform.topology, say, platform.run_dir))
    )
    outlets = closing.enter_context(contextlib.closing(Outlets(options, directory, say)))
    gpus = closing.enter_context(contextlib.closing(GpuWatch(os.environ, say)))
    history = History(directory, platform.command)
    return Parts(options, job, platform, crew, directory, history, outlets, gpus, resumer, say)


def _run_guarded(parts: Parts, link: Link) -> int:
    def interrupt_crew(number: int | None) -> None:
        # While an attempt is watched its ticks carry the signal, which may also prove to be the platform's.
        if number is None or (number in STOP_SIGNALS and not parts.job.watched):
            parts.crew.interrupt(signal_ending(number or signal.SIGKILL))

    link.on_signal = interrupt_crew
    try:
        return run(parts)
    except GuardianGone:
        stopped = parts.job.kill_orphans()
        ending = signal_ending(signal.SIGKILL)
        if parts.history.run.attempts and parts.history.run.exit_code is None:
            parts.history.end_attempt(ending)
            parts.history.finish(ending.kind.value, ending.exit_code)
        parts.record("stopped", ending.reason, survivors=[process.pid for process in stopped.survivors])
        return EXIT_SIGNAL_BASE + signal.SIGKILL
