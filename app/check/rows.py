"""Reads, decodes and measures every row, in several processes."""

import hashlib
import multiprocessing
import os
import signal
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass, replace

import torch

from omni.app.check.findings import Kind
from omni.datamodules.grading.grader import Task
from omni.datamodules.grading.settings import RewardSettings
from omni.datamodules.sources import QUESTION, Source
from omni.modules.encoding.conversations import conversation_samples
from omni.modules.encoding.encoder import Encoder
from omni.modules.encoding.prompts import Fault, attempt
from omni.modules.errors import OmniError
from omni.modules.types.prompts import Prompt, media_parts

_ROWS_PER_TASK = 16
# A process keeps every page of a mapped data set that it has read, so it is replaced after this many rows.
_ROWS_PER_PROCESS = 1024


@dataclass(frozen=True)
class CheckedRow:
    """What a worker has learnt about one row. With a `fault`, only `where` is set besides."""

    where: str
    fault: tuple[Kind, str] | None = None
    length: int = 0  # in tokens; under supervised training, with the response
    fingerprint: bytes = b""  # equal for rows with the same prompt
    task: Task | None = None  # what its rewards are given; None under supervised training
    rewards: Sequence[RewardSettings] = ()
    media_kinds: frozenset[str] = frozenset()
    has_environment: bool = False  # which may draw a task of its own, whatever the row says


@dataclass(frozen=True)
class RowChecker:
    """Reads and encodes a row as training would, and keeps only what the check needs."""

    encoder: Encoder
    is_supervised: bool

    def check(self, source: Source, index: int) -> CheckedRow:
        prompt = source.draw(index)
        if prompt.fault is not None:
            return CheckedRow(prompt.id, (Kind.UNREADABLE, prompt.fault))
        length = attempt(self._length, prompt)
        if isinstance(length, Fault):
            return CheckedRow(prompt.id, (Kind.UNENCODABLE, length.cause))
        kinds = frozenset(part.kind for part in media_parts(prompt.messages))
        has_environment = bool(source.toolbox and source.toolbox.environment)
        fingerprint = _fingerprint(prompt, source.template, has_environment)
        row = CheckedRow(prompt.id, None, length, fingerprint, media_kinds=kinds, has_environment=has_environment)
        return row if self.is_supervised else replace(row, task=Task.of(prompt), rewards=source.rewards_of(prompt))

    def _length(self, prompt: Prompt) -> int:
        if not self.is_supervised:
            return len(self.encoder.encode(prompt.messages, prompt.template_kwargs) or ())
        return max(len(sample.tail) for sample in conversation_samples(self.encoder, prompt) or ())


_work: tuple[RowChecker, Source]  # set once in each worker process, so that a task is only an index


def check_rows(checker: RowChecker, source: Source, workers: int) -> Iterator[CheckedRow]:
    """Checks all rows, in order. The workers are forked, so they share the tables and need not import torch again."""
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    size = workers * _ROWS_PER_PROCESS
    for start in range(0, len(source), size):
        indices = range(start, min(start + size, len(source)))
        count = min(workers, len(indices[::_ROWS_PER_TASK]))
        pool = ProcessPoolExecutor(count, multiprocessing.get_context("fork"), _start_worker, (checker, source))
        done = start
        try:
            for row in pool.map(_check_in_worker, indices, chunksize=_ROWS_PER_TASK):
                yield row
                done += 1
        except BrokenProcessPool as error:
            raise OmniError(
                f"A process died at or soon after {source.layout.where(source.rows[done])}. Either a media file there "
                "crashes its decoder, or memory ran out: lower --workers."
            ) from error
        finally:
            pool.shutdown(cancel_futures=True)


def _start_worker(checker: RowChecker, source: Source) -> None:
    global _work
    _work = checker, source
    torch.set_num_threads(1)  # the parent's thread pool did not come along
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends them


def _check_in_worker(index: int) -> CheckedRow:
    checker, source = _work
    return checker.check(source, index)


def _fingerprint(prompt: Prompt, template: str, has_environment: bool) -> bytes:
    """Hashes a prompt's media and text. Case, spacing and the prompt template make no difference.

    An environment may pose its task from any column, or where there are none from its seed, so those count too.
    """
    parts = [part for message in prompt.messages for part in message.parts]
    text = _squeezed("".join(part for part in parts if isinstance(part, str)))
    for piece in template.split(QUESTION):
        text = text.replace(_squeezed(piece), "", 1)
    if has_environment:
        text += repr(sorted(Task.of(prompt).columns.items()) or prompt.id)
    content = " ".join([text, *(part.digest() for part in parts if not isinstance(part, str))])
    return hashlib.blake2b(content.encode(errors="replace"), digest_size=8).digest()


def _squeezed(text: str) -> str:
    return "".join(text.casefold().split())
