"""The parent process: it starts the job, drains its output, reaps, and outlives a broken watchdog.

It decides nothing while the watchdog lives, and is kept small so that it has little to get wrong.
"""

import errno
import os
import selectors
import signal
import socket
import time
from collections.abc import Callable
from typing import NoReturn

from supervise import log
from supervise.errors import EXIT_REFUSED, EXIT_SIGNAL_BASE
from supervise.probe.errors import unlogged
from supervise.system import linux, wire
from supervise.system.console import Console
from supervise.system.deadline import Pending
from supervise.system.group_signals import GroupSignalDetector
from supervise.system.procfs import holds_gpu, read_stat
from supervise.system.relay import Relay
from supervise.system.spawning import spawn
from supervise.system.stopping import SIGNAL_TIMEOUT, Stopped, spare_unless, stop_tree, while_writing
from supervise.system.tree import job_tree
from supervise.system.writer import BoundedWriter

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)
CTRL_CS_TO_KILL = 3
_PASSED_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM, signal.SIGURG, signal.SIGXCPU, signal.SIGWINCH)
_WATCHDOG_BACKLOG_BYTES = 32 << 20
_PING_SECONDS, _URGENT_PING_SECONDS = 5.0, 1.0
_PINGS_MISSED_WHEN_FROZEN = 10
_READER_TIMEOUT_AFTER_SIGNAL = 10.0


def guard(watchdog: Callable[[socket.socket, int, str], None], grace: float) -> NoReturn:
    """Fork `watchdog(connection, guardian's pid, address)`, and serve it until the run is over."""
    _occupy_standard_descriptors()
    linux.adopt_orphans()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    # What our caller ignores (nohup) stays ignored.
    heeded = [number for number in STOP_SIGNALS + _PASSED_SIGNALS if signal.getsignal(number) != signal.SIG_IGN]
    inherited_mask = signal.pthread_sigmask(signal.SIG_BLOCK, ())
    signals = linux.SignalReader([*heeded, signal.SIGCHLD])
    address = f"supervise-{os.urandom(12).hex()}"
    detector = GroupSignalDetector()
    ours, theirs = socket.socketpair()
    guardian_pid = os.getpid()
    if (pid := os.fork()) == 0:
        try:
            ours.close()
            os.close(signals.descriptor)
            _detach()
            watchdog(theirs, guardian_pid, address)
        finally:
            os._exit(0)
    theirs.close()
    exit_code = _Guardian(pid, ours, signals, detector, set(inherited_mask), address, grace).serve()
    detector.dismiss()
    os._exit(exit_code)


def _occupy_standard_descriptors() -> None:
    """Else a socket of ours could become the job's stdout."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)


def _detach() -> None:
    """The watchdog must survive what kills the guardian's group, or a scheduler sends to all, to clear up after it."""
    os.setsid()
    for number in STOP_SIGNALS + _PASSED_SIGNALS:
        signal.signal(number, lambda *_: None)  # unlike SIG_IGN, its helpers do not inherit this
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    nowhere = os.open(os.devnull, os.O_RDWR)
    for descriptor in range(3):
        os.dup2(nowhere, descriptor)
    os.close(nowhere)


class _Guardian:
    def __init__(
        self,
        watchdog: int,
        connection: socket.socket,
        signals: linux.SignalReader,
        detector: GroupSignalDetector,
        inherited_mask: set[int],
        address: str,
        grace: float,
    ) -> None:
        self._watchdog: int | None = watchdog
        self._tree = job_tree(os.getpid(), read_stat(watchdog))
        self._connection = connection
        self._signals = signals
        self._detector = detector
        self._inherited_mask = inherited_mask
        self._grace = grace
        self._console = Console()
        log.console = self._console.say
        self._to_watchdog = BoundedWriter(connection.fileno(), _WATCHDOG_BACKLOG_BYTES)
        self._unpacker = wire.MessageReader()
        self._selector = selectors.DefaultSelector()
        self._selector.register(connection, selectors.EVENT_READ, self._hear_watchdog)
        self._selector.register(signals.descriptor, selectors.EVENT_READ, self._take_signals)
        self._relay = Relay(self._console, self._selector, address, self._tell)
        self._job: int | None = None
        self._job_code: int | None = None
        self._stop_code: int | None = None  # of a stop that the watchdog has begun
        self._final_code: int | None = None
        self._stop_signal: int | None = None
        self._ctrl_cs = 0
        self._watched = True
        self._pings_missed = 0
        self._pinged_at = time.monotonic()

    def serve(self) -> int:
        while self._watched and self._final_code is None:
            self._turn(self._check_pulse())
        exit_code = self._carry_on_unwatched() if self._final_code is None else self._final_code
        self._relay.stop_reading()
        self._flush_console()
        self._console.report_losses()
        self._flush_console()
        self._relay.hand_over()
        self._see_watchdog_out()
        return exit_code

    def _turn(self, longest: float) -> None:
        due = self._relay.due
        for key, _ in self._selector.select(longest if due is None else min(longest, due - time.monotonic())):
            try:
                key.data()
            except Exception as error:  # were we to die, the watchdog would take the job down
                log.note_error()
                log.info_once(f"a fault in supervise itself; please report it: {error!r}", "fault")
        self._relay.attend()
        while unlogged:
            self._tell(wire.IgnoredError(unlogged.popleft().encode(errors="replace")))

    def _tell(self, message: wire.Message) -> bool:
        essential = not isinstance(message, wire.Output)
        return self._watched and self._to_watchdog.write(wire.encode(message), essential)

    def _hear_watchdog(self) -> None:
        try:
            data = self._connection.recv(1 << 16)
        except OSError:
            log.note_error()
            data = b""
        if not data:
            self._selector.unregister(self._connection)
            self._watched = False
        self._pings_missed = 0
        for message in self._unpacker.feed(data):
            match message:
                case wire.Launch():
                    self._launch(message)
                case wire.Say(text):
                    self._relay.drain()
                    self._console.say(text.decode())
                case wire.Flush():
                    self._reap()
                    self._relay.drain()
                    self._tell(message)
                case wire.Stopping(exit_code):
                    self._stop_code = exit_code
                case wire.Finish(exit_code):
                    self._final_code = exit_code

    def _check_pulse(self) -> float:
        """Returns the seconds to the next check. Pings are counted, not timed: we may have been suspended too."""
        needed_now = self._job is None or self._stop_signal is not None or self._stop_code is not None
        interval = _URGENT_PING_SECONDS if needed_now else _PING_SECONDS
        if (left := self._pinged_at + interval - time.monotonic()) > 0:
            return left
        self._pinged_at = time.monotonic()
        self._pings_missed += 1
        started = self._job is not None or self._job_code is not None
        if self._pings_missed == _PINGS_MISSED_WHEN_FROZEN:
            self._console.say("the watchdog does not answer; the job is unwatched until it does.")
        if self._pings_missed < _PINGS_MISSED_WHEN_FROZEN:
            self._tell(wire.Ping())
        elif needed_now and (started or self._stop_signal):
            self._kill_watchdog()
            self._watched = False
            return 0
        return interval

    def _kill_watchdog(self) -> None:
        if self._watchdog is not None:  # not yet reaped, so the pid is still its own
            os.kill(self._watchdog, signal.SIGKILL)

    def _launch(self, order: wire.Launch) -> None:
        ends = {stream: self._relay.open_channel(stream, None) for stream in self._console.streams}
        try:
            self._job = spawn(order, ends[self._console.stdout], ends[self._console.stderr], self._inherited_mask)
        except OSError as error:
            self._tell(wire.LaunchFailed(error.errno or errno.EINVAL))
        else:
            self._job_code = self._stop_code = None
            self._tell(wire.Launched(self._job))
        finally:
            for end in ends.values():
                os.close(end)

    def _take_signals(self) -> None:
        for number, from_terminal in self._signals.read():
            if number == signal.SIGCHLD:
                self._reap()
            elif number == signal.SIGWINCH:
                self._relay.resize()
            else:
                if number in STOP_SIGNALS:
                    self._stop_signal = self._stop_signal or number
                self._ctrl_cs += number == signal.SIGINT
                reached_job = self._reached_job(number, from_terminal)
                told = self._tell(wire.Signalled(number, reached_job))
                if not told and not reached_job and self._job is not None and number not in STOP_SIGNALS:
                    os.kill(self._job, number)

    def _reached_job(self, number: int, from_terminal: bool) -> bool:
        # A hang-up from the kernel may have gone to us alone, as the session's leader.
        to_group = self._detector.also_got(number) or (from_terminal and number in (signal.SIGINT, signal.SIGQUIT))
        return to_group and (self._job is None or os.getpgid(self._job) == os.getpgrp())

    def _reap(self) -> None:
        with log.suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                pid, code = ended[0], os.waitstatus_to_exitcode(ended[1])
                if pid == self._watchdog:
                    self._watchdog = None
                elif pid == self._detector.pid:
                    self._detector.pid = None
                elif pid == self._job:
                    self._job, self._job_code = None, code if code >= 0 else EXIT_SIGNAL_BASE - code
                    self._relay.drain()
                    self._tell(wire.Exited(self._job_code))

    def _carry_on_unwatched(self) -> int:
        if self._job is not None and self._stop_code is None and self._stop_signal is None:
            self._console.say("the watchdog has died. The job runs on unwatched.")
            while self._job is not None and self._stop_signal is None:
                self._turn(60)
        else:
            self._console.say("the watchdog has died; clearing up without it.")
        if self._stop_signal is not None:
            exit_code = EXIT_SIGNAL_BASE + self._stop_signal
        else:
            exit_code = next(code for code in (self._stop_code, self._job_code, EXIT_REFUSED) if code is not None)
        if exit_code == 0:
            spare_unless(self._tree, holds_gpu)
        stopping: Pending[Stopped] = Pending(self._stop_job)
        while not stopping.done:
            self._turn(0.05)
        return exit_code

    def _stop_job(self) -> Stopped:
        """A job that has been told already may be saving: it is not told again until it has gone quiet."""
        writing = while_writing(self._tree)
        while self._stop_code is not None and writing():
            time.sleep(0.1)
        grace = (
            self._grace if self._stop_code is not None or not self._stop_signal else max(self._grace, SIGNAL_TIMEOUT)
        )
        return stop_tree(self._tree, grace, hold=writing, hurry=lambda: self._ctrl_cs >= CTRL_CS_TO_KILL)

    def _flush_console(self) -> None:
        """However slow the reader: without us the job would be waiting for it."""
        while not self._console.flushed(_READER_TIMEOUT_AFTER_SIGNAL if self._stop_signal else float("inf")):
            self._turn(0.005)

    def _see_watchdog_out(self) -> None:
        """It leaves right after its last word; reap it, so that our caller is left no orphan."""
        deadline = time.monotonic() + 1
        while self._watchdog and time.monotonic() < deadline:
            self._turn(0.05)
        self._kill_watchdog()
