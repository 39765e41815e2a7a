"""The program of a grading worker: a small supervisor, and its child, which grades.

The child cannot be relied on to end itself: it may be stuck in C code that holds the interpreter's lock.
"""

import os
import pickle
import select
import signal
from contextlib import suppress
from multiprocessing.connection import Connection

from omni.datamodules.grading.calling import call, describe

# On these the trainer finishes its step, for which it needs its workers. SLURM sends them to every process.
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)


def main(descriptor: int, trainer: int) -> None:
    if child := os.fork():  # safe: nothing has started a thread yet
        os.close(descriptor)
        _supervise(child, trainer)
    else:
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.set_inheritable(descriptor, False)
        _outlast_stop_signals()
        with suppress(EOFError, ConnectionError):
            _serve(Connection(descriptor))


def _supervise(child: int, trainer: int) -> None:
    """Kill the child, and what it has started, when the trainer writes to stdin or is gone."""
    os.setpgid(child, child)
    while os.getppid() == trainer and not select.select([0], [], [], 0.5)[0]:
        pass
    with suppress(OSError):
        os.killpg(child, signal.SIGKILL)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    os._exit(status if status >= 0 else 128 - status)


def _outlast_stop_signals() -> None:
    """They arrive blocked. Handlers, unlike ignoring, leave the processes that a reward starts open to them."""
    for number in STOP_SIGNALS:
        signal.signal(number, lambda *_: None)
    os.register_at_fork(after_in_child=lambda: [signal.signal(number, signal.SIG_DFL) for number in STOP_SIGNALS])
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)


def _serve(connection: Connection) -> None:
    builder = connection.recv()
    try:
        function = pickle.loads(builder)()
    except Exception as error:
        connection.send({"error": f"raised {describe(error)}"})
        return
    connection.send({})
    while True:
        connection.send(call(function, *connection.recv()))
