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
from omni.datamodules.sources import QUESTION, Source, UnreadablePrompt
from omni.modules.encoding.conversations import conversation_samples
from omni.modules.encoding.encoder import Encoder
from omni.modules.encoding.prompts import Fault, attempt
from omni.modules.errors import OmniError, require
from omni.modules.types.prompts import Prompt

_ROWS_PER_TASK = 16
# A process keeps every page of a mapped data set that it has read, so it is replaced after this many rows.
_ROWS_PER_PROCESS = 1024


@dataclass(frozen=True)
class Row:
    where: str
    fault: tuple[Kind, str] | None = None
    length: int = 0  # in tokens; under supervised training, with the response
    fingerprint: bytes = b""
    task: Task | None = None
    rewards: Sequence[RewardSettings] = ()


@dataclass(frozen=True)
class Reader:
    encoder: Encoder
    is_supervised: bool

    def read(self, source: Source, index: int) -> Row:
        prompt = source.draw(index)
        if isinstance(prompt, UnreadablePrompt):
            return Row(prompt.id, (Kind.UNREADABLE, prompt.fault))
        length = attempt(self._length, prompt)
        if isinstance(length, Fault):
            return Row(prompt.id, (Kind.UNENCODABLE, length.cause))
        row = Row(prompt.id, None, length, _fingerprint(prompt, source.template))
        return row if self.is_supervised else replace(row, task=Task.of(prompt), rewards=source.rewards_of(prompt))

    def _length(self, prompt: Prompt) -> int:
        if not self.is_supervised:
            return len(self.encoder.encode(prompt.messages, prompt.template_kwargs) or ())
        require(prompt.response or prompt.answer, "it has nothing to teach. Fill in `response` or remove the row.")
        return max(len(sample.prompt) for sample in conversation_samples(self.encoder, prompt) or ())


_work: tuple[Reader, Source]  # in a worker


def read_rows(reader: Reader, source: Source, workers: int) -> Iterator[Row]:
    """In order. The workers are forked, so they share the tables and need not import torch again."""
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    size, context = workers * _ROWS_PER_PROCESS, multiprocessing.get_context("fork")
    for start in range(0, len(source), size):
        indices = range(start, min(start + size, len(source)))
        count = min(workers, len(indices[::_ROWS_PER_TASK]))
        pool = ProcessPoolExecutor(count, context, _begin, (reader, source))
        done = start
        try:
            for row in pool.map(_read, indices, chunksize=_ROWS_PER_TASK):
                yield row
                done += 1
        except BrokenProcessPool as error:
            raise OmniError(
                f"A process died at or soon after {source.layout.where(source.rows[done])}. Either a media file there "
                "crashes its decoder, or memory ran out: lower --workers."
            ) from error
        finally:
            pool.shutdown(cancel_futures=True)


def _begin(reader: Reader, source: Source) -> None:
    global _work
    _work = reader, source
    torch.set_num_threads(1)  # the parent's thread pool did not come along
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends them


def _read(index: int) -> Row:
    reader, source = _work
    return reader.read(source, index)


def _fingerprint(prompt: Prompt, template: str) -> bytes:
    """Of the media's bytes, and of the text but for case, spacing and the prompt template."""
    parts = [part for message in prompt.messages for part in message.parts]
    text = _squeezed("".join(part for part in parts if isinstance(part, str)))
    for piece in template.split(QUESTION):
        text = text.replace(_squeezed(piece), "", 1)
    content = " ".join([text, *(part.digest() for part in parts if not isinstance(part, str))])
    return hashlib.blake2b(content.encode(errors="replace"), digest_size=8).digest()


def _squeezed(text: str) -> str:
    return "".join(text.casefold().split())
