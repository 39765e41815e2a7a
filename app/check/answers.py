"""Whether a row's own answer, written as its reward expects, gets full marks."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from cachetools import LRUCache

from omni.app.check.findings import Findings, Kind
from omni.app.check.rows import Row
from omni.datamodules import rewards
from omni.datamodules.grading.environment import WeightedRewards
from omni.datamodules.grading.grader import Task
from omni.datamodules.grading.settings import RewardSettings
from omni.datamodules.rewards.answers import BOX
from omni.modules.errors import OmniError
from omni.modules.types.prompts import Message, Prompt, Score

_UNJUDGED = ("format", "reward_model")  # one ignores the answer, and the other has no full marks
_SAMPLED_ROWS = 50  # for the user's own rewards and Gym, each call of which may run a program or pay a judge
_FULL = 1 - 1e-9


class AnswerCheck:
    """For one data set."""

    def __init__(self, findings: Findings) -> None:
        self._findings = findings
        self._environments: dict[str, WeightedRewards] = {}
        self._verdicts: LRUCache[int, str | None] = LRUCache(1 << 16)
        self._tried: Counter[str] = Counter()
        self._confirmed: set[str] = set()
        self._always_failed = False  # the latest shortfall: every form of the answer made the reward fail

    def check(self, row: Row) -> None:
        for part in row.rewards:
            if row.task is None or not row.task.answer or part.name in _UNJUDGED:
                continue
            if part.name in rewards.__all__:
                self._check_built_in(part, row.task, row.where)
            elif self._tried[repr(part)] < _SAMPLED_ROWS:
                self._check_unknown(part, row.task, row.where)

    def _check_built_in(self, part: RewardSettings, task: Task, where: str) -> None:
        key = hash((repr(part), task.answer, repr(task.row.get("options"))))  # all that a built-in reward reads
        if key not in self._verdicts:
            self._verdicts[key] = self._shortfall(part, task)
        if verdict := self._verdicts[key]:
            self._findings.add(Kind.UNREWARDED, where, f"{verdict}. Mend the answer, or choose another reward.")

    def _check_unknown(self, part: RewardSettings, task: Task, where: str) -> None:
        """Its form can only be guessed, so a miss is a warning, and one that comes first ends the guessing."""
        name = repr(part)
        self._tried[name] += 1
        try:
            verdict = self._shortfall(part, task)
        except OmniError as error:  # it cannot even start
            self._findings.add(Kind.UNAVAILABLE, where, str(error))
            self._tried[name] = _SAMPLED_ROWS
            return
        if verdict is None:
            self._confirmed.add(name)
        elif self._always_failed:
            self._findings.add(Kind.UNREWARDED, where, f"{verdict}. Mend the reward or the row.")
            self._tried[name] = self._tried[name] if name in self._confirmed else _SAMPLED_ROWS
        elif name in self._confirmed:
            self._findings.add(Kind.UNPROVEN, where, f"{verdict}, unlike earlier rows. Check the answer.")
        else:
            remedy = "The answer was tried bare, tagged and boxed. Unless the reward reads another form, mend it."
            self._findings.add(Kind.UNPROVEN, where, f"{verdict}. {remedy}")
            self._tried[name] = _SAMPLED_ROWS

    def _shortfall(self, part: RewardSettings, task: Task) -> str | None:
        """How the best of the responses fared, unless one got full marks."""
        if (name := repr(part)) not in self._environments:
            self._environments[name] = WeightedRewards([replace(part, weight=1.0)])
        environment = self._environments[name]
        messages = tuple(Message(turn["role"], (turn["content"],)) for turn in task.messages)
        prompt = Prompt("", "", messages, task.answer, environment, task.row)
        scores: dict[str, Score] = {}
        for response in _responses(part, task.answer):
            (score,) = environment.score(prompt, [response])
            is_built_in = part.name in rewards.__all__
            accepts = score.reward > 0 if score.correct is None else score.correct
            if score.error is None and (score.reward >= _FULL if is_built_in else accepts):
                return None
            scores[response] = score
        response, best = max(scores.items(), key=lambda item: (item[1].error is None, item[1].reward))
        self._always_failed = best.error is not None
        outcome = best.error or f"reward `{part.name}` gives {best.reward:g}"
        return f"for the response {response!r:.120}, {outcome.rstrip('.')}"


def _responses(part: RewardSettings, answer: str) -> Iterator[str]:
    tag = part.options.get("answer_tag") or part.options.get("tag") or "answer"
    tagged = f"<{tag}>{answer}</{tag}>"
    boxed = answer if answer.startswith(BOX) else f"{BOX}{answer}}}"
    yield from {
        "bbox_giou": [tagged.replace("'", "").replace('"', "")],
        "code_jaccard": [answer],
        "exact_alnum": [tagged],
        "final_answer": [tagged, answer],
        "first_match": [answer],
        "geo3k": [f"</think>{boxed}"],
        "math_expr": [tagged],
        "math_verify": [boxed],
        "multiple_choice": [f"{BOX}{answer.upper()}}}"],
    }.get(part.name, [answer, *(f"<think>So.</think>\n{form}" for form in (tagged, boxed))])
