"""The program of a grading worker: a small supervisor, and its child, which grades.

The child cannot be relied on to end itself: it may be stuck in C code that holds the interpreter's lock.
"""

import os
import pickle
import select
import signal
from contextlib import suppress
from multiprocessing.connection import Connection

from omni.datamodules.grading.calling import awaited, begin, call, describe
from omni.modules.common.console import outlast_console

# On these the trainer finishes its step, for which it needs its workers. SLURM sends them to every process.
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)


def main(descriptors: list[int], trainer: int) -> None:
    """`descriptors` are the worker's ends of its connections, and `trainer` is the process that started it."""
    if child := os.fork():  # safe: nothing has started a thread yet
        for descriptor in descriptors:
            os.close(descriptor)
        _supervise(child, trainer)
    else:
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        for descriptor in descriptors:
            os.set_inheritable(descriptor, False)
        _outlast_stop_signals()
        outlast_console()  # a reward may print
        with suppress(EOFError, ConnectionError):
            _serve(*map(Connection, descriptors))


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
    """Unblocks them, with handlers that do nothing. If ignored, they would be so in the processes of a reward too."""
    for number in STOP_SIGNALS:
        signal.signal(number, lambda *_: None)
    os.register_at_fork(after_in_child=lambda: [signal.signal(number, signal.SIG_DFL) for number in STOP_SIGNALS])
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)


def _serve(first: Connection, *others: Connection) -> None:
    """Builds the reward from the first message, and replies with what went wrong, or None. Then answers calls."""
    builder = first.recv()
    try:
        function = pickle.loads(builder)()
    except Exception as error:
        first.send(f"raised {describe(error)}")
        return
    first.send(None)
    if not others:
        while True:
            arguments, _ = first.recv()
            first.send(call(function, arguments))
    from omni.datamodules.grading import loop  # asyncio would double the start-up of a plain reward's worker

    async def answer(connection: Connection) -> None:
        """Replies to each call with its score, or with None if it was cancelled at its time limit."""
        with suppress(EOFError, ConnectionError):
            while True:
                await loop.readable(connection)
                arguments, seconds = connection.recv()
                connection.send(await loop.within(seconds, awaited(begin(function, arguments))))

    for lane in [loop.foreground().submit(answer(connection)) for connection in (first, *others)]:
        loop.foreground().result(lane)
