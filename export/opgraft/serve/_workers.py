"""Runs a server as several processes, since the GIL holds each to about one core."""

import contextlib
import logging
import mmap
import multiprocessing
import os
import secrets
import signal
import socket
import sys
from collections.abc import Callable
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any

from .._errors import OpgraftError
from ._team import Team

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)

Announce = Callable[[Any], None]
Work = Callable[[Announce, Team], None]

_log = logging.getLogger("opgraft")


def _worker(work: Work, team: Team, go_on: socket.socket, report: Connection) -> None:
    for number in STOP_SIGNALS:  # Ctrl-C and systemd send them to every process
        signal.signal(number, signal.SIG_IGN)
    go_on.close()
    # The workers' threads outnumber the cores. Under this policy one that wakes does not interrupt
    # another, which is worth a tenth of a small model's rate.
    with contextlib.suppress(OSError):  # a sandbox may forbid it
        if os.sched_getscheduler(0) == os.SCHED_OTHER:
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    if team.index:  # the first speaks for all
        _log.setLevel(logging.WARNING)
    try:
        work(report.send, team)
    except (OpgraftError, OSError) as error:
        _log.debug("A worker failed", exc_info=True)
        report.send(OpgraftError(str(error)))
        sys.exit(1)


def _stop_on_signals(go_on: socket.socket) -> None:
    def end(number: int, _: Any) -> None:
        for process in multiprocessing.active_children():
            process.kill()
        os._exit(128 + number)

    def stop(*_: Any) -> None:
        go_on.close()
        for number in STOP_SIGNALS:  # a second signal does not wait
            signal.signal(number, end)

    for number in STOP_SIGNALS:
        signal.signal(number, stop)


def _ending(name: str, code: int) -> OpgraftError:
    how = f"exited with {code}" if code > 0 else f"got signal {-code}, {signal.strsignal(-code)}"
    return OpgraftError(f"{name} {how}; the other workers have stopped")


def _watch(workers: dict[Any, BaseProcess], go_on: socket.socket, announce: Announce) -> None:
    """Until all have ended. The first to end stops the others."""
    loading, failures = len(workers), []
    while workers:
        report: Any = wait(list(workers))[0]
        try:
            message = report.recv()
        except EOFError:
            go_on.close()
            (process := workers.pop(report)).join()
            if process.exitcode:
                failures.append(_ending(process.name, process.exitcode))
            continue
        if isinstance(message, OpgraftError):
            failures.append(message)
        elif not (loading := loading - 1):
            announce(message)
    if failures:
        raise failures[0]


def supervise(count: int, work: Work, announce: Announce) -> None:
    """Announces once, when every worker has.

    It forks, so neither gRPC nor CUDA may have started in this process.
    """
    context, token = multiprocessing.get_context("fork"), secrets.token_hex()
    loaded: Any = memoryview(mmap.mmap(-1, 4 * count)).cast("i")
    addresses = [f"\0opgraft-{token}-{index}" for index in range(count)]  # these leave no file
    stop, go_on = socket.socketpair()  # which also closes if this process is killed
    workers: dict[Any, BaseProcess] = {}
    with stop, go_on:
        _stop_on_signals(go_on)
        for index in range(count):
            reports, report = context.Pipe(duplex=False)
            with report:
                args = work, Team(index, loaded, addresses, stop), go_on, report
                workers[reports] = context.Process(None, _worker, f"worker {index}", args)
                workers[reports].start()
        _watch(workers, go_on, announce)
