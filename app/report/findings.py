"""What a run's metrics say is going wrong, in plain words."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import fmean, median, variance

from omni.app.evaluation.explanations import advice_for, groups_by_source
from omni.app.run.folder import Run
from omni.modules.rollout.causes import cause_of_no_answer, unanswered
from omni.modules.settings.rollout import HEALTHY_PROB_ERROR

_MIN_STEPS = 6  # for a trend
_UNANSWERED = 0.25  # the share of responses without an answer from which accuracy misleads
_SMALLEST_GAIN = 0.02  # that counts as progress: of accuracy, or relative to the size of a reward or a loss
_SOLVED = 0.9  # the accuracy from which low entropy and flat groups are what success looks like
_STANDSTILL_ADVICE = (
    "Check that the rows' answers are right, and that the model's are graded as they should be. If so, raise "
    "model.optimizer.learning_rate or train for longer."
)
_FAULTS = ("fault", "timeout")  # the endings that mask an episode
# By each ending at a limit: what the episode ran out of, and the remedy.
_LIMITS = {
    "max_turns": ("turns", "Raise model.rollout.max_turns, or say in the prompt how many calls the model has."),
    "max_tokens": ("tokens", "Raise model.rollout.max_new_tokens, which covers all turns of an episode."),
    "context": ("context", "Raise model.policy.context_length, or shorten the results with data.tool_limits."),
}


@dataclass(frozen=True)
class RunWarning:
    """One thing that is going wrong in a run, as the page and the terminal show it."""

    title: str
    evidence: str
    advice: str


def run_warnings(run: Run) -> list[RunWarning]:
    checks = (
        _disagreement,
        _no_answer,
        _reward_hacking,
        _entropy,
        _flat_groups,
        _regression,
        _held_out_standstill,
        _training_standstill,
        _truncation,
        _unused_tools,
        _mistaken_calls,
        _episode_limits,
        _episode_faults,
        _lost_data,
        _skipped_updates,
        _damage,
    )
    return [warning for check in checks for warning in check(run)]


def _disagreement(run: Run) -> Iterator[RunWarning]:
    if (errors := _late(run, "train/token_mult_prob_error")) and median(errors) > HEALTHY_PROB_ERROR:
        yield RunWarning(
            "Engine and trainer disagree",
            f"Their token probabilities lately differ by a factor of {median(errors):.3g}; healthy is below "
            f"{HEALTHY_PROB_ERROR}.",
            "Check model.vllm.engine_kwargs and the library versions, or compare with --model.engine torch.",
        )


def _no_answer(run: Run) -> Iterator[RunWarning]:
    """One warning for each data set, or for all if they have no figures of their own. Training's figure comes first."""
    warned: set[str | None] = set()
    for kind, where in (("train", "recent training"), ("val", "the latest held-out")):
        pattern = re.compile(rf"{kind}/(?!reward/)(.+)/no_answer_fraction")
        by_source: dict[str | None, str] = {
            found[1]: found[0] for found in map(pattern.fullmatch, run.metrics) if found
        }
        for source, metric in (by_source or {None: f"{kind}/no_answer_fraction"}).items():
            shares = _late(run, metric) if kind == "train" else run.values(metric)[-1:]
            if shares and fmean(shares) > _UNANSWERED and not warned & {source, None}:
                warned.add(source)
                yield RunWarning(
                    f"No answer found in responses to {source}" if source else "No answer found in many responses",
                    f"{fmean(shares):.0%} of {where} responses have none, and they count as wrong.",
                    _why_no_answer(run, kind, source),
                )


def _why_no_answer(run: Run, kind: str, source: str | None) -> str:
    """The likely cause, going by the latest logged responses that have no answer."""
    last = run.step
    steps = [step for step in run.folder.rollout_files(kind) if step <= last]
    for step in reversed(steps[-20:]):
        logged = groups_by_source(run.folder.read_rollouts(kind, step))
        groups = [group for name, found in logged.items() if source in (None, name) for group in found]
        if responses := unanswered(groups):
            return cause_of_no_answer(responses, advice_for(groups))
    if fmean(_late(run, f"{kind}/truncated_response_fraction") or [0]) > _UNANSWERED:
        return "Many are cut off. Raise model.rollout.max_new_tokens."
    return "Ask for the form that the reward reads in data.prompt_template, or choose another of data.rewards."


def _reward_hacking(run: Run) -> Iterator[RunWarning]:
    reward = _trend(run, "train/reward")
    accuracy = _trend(run, "train/accuracy")
    if reward and accuracy and reward.rise > max(0.05, 2 * reward.noise) and accuracy.rise < 0.02 and not _solved(run):
        yield RunWarning(
            "Reward rises, but accuracy does not",
            f"Reward went from {reward}, and accuracy from {accuracy}.",
            "The model earns credit for something other than right answers, such as format. See in the curves "
            "which part of the reward rises, and lower its weight.",
        )


def _entropy(run: Run) -> Iterator[RunWarning]:
    if (entropy := _trend(run, "train/entropy")) and entropy.late < entropy.early / 4 and not _solved(run):
        yield RunWarning(
            "Entropy is collapsing",
            f"It fell from {entropy}, so the model tries few different answers.",
            "Lower model.optimizer.learning_rate, or raise model.rollout.temperature or model.loss.clip_high.",
        )


def _flat_groups(run: Run) -> Iterator[RunWarning]:
    flat = _late(run, "train/flat_group_fraction")
    if not flat or fmean(flat) <= 0.7:
        return
    if not any(run.values("train/reward")):
        advice = "Every reward so far is 0. Read some rollouts: data.rewards may expect another format."
    elif _solved(run):
        advice = "The model has solved these prompts. Stop here, or move on to harder data."
    elif run.setting("model.rollout.dynamic_sampling"):
        advice = "Dynamic sampling replaces them, at the cost of more draws. Raise model.rollout.group_size."
    else:
        advice = "Raise model.rollout.group_size or temperature, or set model.rollout.dynamic_sampling."
    evidence = f"In {fmean(flat):.0%} of recent groups all rollouts had the same reward, which teaches nothing."
    yield RunWarning("Most groups are flat", evidence, advice)


def _regression(run: Run) -> Iterator[RunWarning]:
    name, sign = ("loss", -1) if "val/loss" in run.metrics else ("accuracy", 1)
    series = _finite(run, f"val/{name}")
    if not series:
        return
    best = max(series, key=lambda step: sign * series[step])
    last = max(series)
    if sign * (series[best] - series[last]) > (0.05 * series[best] if name == "loss" else 0.1):
        yield RunWarning(
            f"Held-out {name} has got worse",
            f"It was {series[best]:.3g} at step {best}, and is {series[last]:.3g} at step {last}.",
            "Export an earlier step, or lower model.optimizer.learning_rate.",
        )


def _held_out_standstill(run: Run) -> Iterator[RunWarning]:
    """Warns if the main held-out figure has made no progress. If it has, each data set's own is looked at."""
    name = next((name for name in ("accuracy", "reward", "loss") if run.values(f"val/{name}")), None)
    if name is None:
        return
    if warning := _standstill(run, f"val/{name}", f"Held-out {name}"):
        if not any(_regression(run)):  # which says more
            yield warning
        return
    for metric in run.metrics:
        is_part = "/reward/" in metric  # a part of the reward may be called `accuracy`
        found = re.fullmatch(rf"val/(.+)/{name}", metric)
        if found and not is_part and (warning := _standstill(run, metric, f"Held-out {name} on {found[1]}")):
            yield warning


def _standstill(run: Run, metric: str, subject: str) -> RunWarning | None:
    """A warning if a held-out metric has always been the same, or is no better than it began."""
    series = _finite(run, metric)
    if len(series) < 2:
        return None
    first, *later = series.values()
    is_accuracy = metric.endswith("/accuracy")
    is_solved = is_accuracy and first >= _SOLVED
    advice = "The model solved this data from the start. Hold out harder rows." if is_solved else _STANDSTILL_ADVICE
    if _is_constant([first, *later]):
        evidence = f"It was {first:.3g} each of the {len(series)} times, from step {min(series)} to step {max(series)}."
        return RunWarning(f"{subject} has never moved", evidence, advice)
    sign = -1 if metric.endswith("/loss") else 1
    gain = max(sign * (value - first) for value in (later[-1], fmean(later[len(later) // 2 :])))
    smallest = _SMALLEST_GAIN * (1 if is_accuracy else abs(first))
    if gain > smallest or is_solved or max(series) - min(series) < _MIN_STEPS:
        return None
    evidence = f"It was {first:.3g} at step {min(series)}, and is {later[-1]:.3g} at step {max(series)}."
    return RunWarning(f"{subject} has hardly improved", evidence, advice)


def _training_standstill(run: Run) -> Iterator[RunWarning]:
    """Warns of the first training figure that should move and never has, unless another warning explains it."""
    if any(_flat_groups(run)) or any(_reward_hacking(run)):
        return
    subjects = {
        "train/learning_rate": "The learning rate",
        "train/grad_norm": "The gradient norm",
        "train/reward": "Training reward",
        "train/accuracy": "Training accuracy",
        "train/entropy": "Entropy",
        "train/kl": "KL",
    }
    if run.setting("method") == "sft":  # GRPO's loss may well stay at 0
        subjects["train/loss"] = "Training loss"
    for metric, subject in subjects.items():
        values = run.values(metric)
        is_meant_to_stay = metric == "train/learning_rate" and any(values)
        if len(values) >= _MIN_STEPS and _is_constant(values) and not is_meant_to_stay:
            is_solved = metric in ("train/reward", "train/accuracy") and _solved(run)
            advice = "The model has solved these prompts. Move on to harder data." if is_solved else _STANDSTILL_ADVICE
            yield RunWarning(
                f"{subject} has never moved", f"It was {values[0]:.3g} at all {len(values):,} steps.", advice
            )
            return


def _truncation(run: Run) -> Iterator[RunWarning]:
    cut = _late(run, "train/truncated_response_fraction")
    lengths = _late(run, "train/response_length")
    if cut and fmean(cut) > 0.25 and max(lengths, default=0) > 16:  # a limit of a few tokens is meant to cut
        yield RunWarning(
            "Many responses are cut off",
            f"{fmean(cut):.0%} of recent rollouts ran out of tokens.",
            "Raise model.rollout.max_new_tokens and model.policy.context_length, or model.shaping.overlong_penalty.",
        )


def _unused_tools(run: Run) -> Iterator[RunWarning]:
    """A run without any call is warned only if it lists tools. A game's moves count as calls."""
    calls = _trend(run, "train/tool_calls")
    if calls is None or _solved(run):
        return
    peak = max(run.values("train/tool_calls"))
    if calls.early >= 0.1 and calls.late < calls.early / 10:
        yield RunWarning(
            "The model is giving up its tools",
            f"Calls per episode fell from {calls}.",
            "Its calls earn less than answering at once. Read some episodes to see whether the results help. If so, "
            "teach the calls with a short supervised start, or add a reward for right answers that used a tool.",
        )
    elif not peak and run.setting("data.tools"):
        yield RunWarning(
            "The model never calls a tool",
            f"No episode of {len(run.values('train/tool_calls')):,} steps had a call, so none can be rewarded.",
            "Ask for calls in data.system_prompt, or teach them with a short supervised start.",
        )


def _mistaken_calls(run: Run) -> Iterator[RunWarning]:
    if (mistakes := _late(run, "train/tool_mistake_fraction")) and fmean(mistakes) > 0.5:
        yield RunWarning(
            "Most tool calls fail",
            f"{fmean(mistakes):.0%} of recent calls were malformed, did not fit their tool, or were refused by it.",
            'Read the errors under the filter "Mistaken call". Make the tools\' docstrings clearer, or teach the '
            "calls with a short supervised start.",
        )


def _episode_limits(run: Run) -> Iterator[RunWarning]:
    shares = {ending: fmean(_late(run, f"train/ended/{ending}") or [0]) for ending in _LIMITS}
    commonest = max(shares, key=lambda ending: shares[ending])
    is_told = commonest == "max_tokens" and any(_truncation(run))
    if sum(shares.values()) > 0.5 and not is_told and not _solved(run):
        lacking, advice = _LIMITS[commonest]
        evidence = (
            f"{sum(shares.values()):.0%} of recent episodes did, and {shares[commonest]:.0%} ran out of {lacking}."
        )
        yield RunWarning("Most episodes end at a limit", evidence, advice)


def _episode_faults(run: Run) -> Iterator[RunWarning]:
    for prefix, where in (("train", "training"), ("val", "held-out")):
        crashed, late = (fmean(run.values(f"{prefix}/ended/{ending}") or [0]) for ending in _FAULTS)
        if crashed or late:
            remedy = "Mend the tool or its server." if crashed >= late else "Allow more time in data.tool_limits."
            yield RunWarning(
                f"Tools failed on {where} data",
                f"{100 * crashed:.2g}% of episodes ended in a fault and {100 * late:.2g}% timed out. They are left "
                "out of training and of the means.",
                f'The run\'s log and the filter "Masked episode" show the causes. {remedy}',
            )


def _grader_errors(run: Run, prefix: str) -> list[float]:
    """At each step, the share of rollouts whose grader failed. The logged share includes masked episodes."""
    masked = [_finite(run, f"{prefix}/ended/{ending}") for ending in _FAULTS]
    ungraded = _finite(run, f"{prefix}/grader_error_fraction")
    rests = (share - sum(series.get(step, 0) for series in masked) for step, share in ungraded.items())
    return [max(round(rest, 6), 0) for rest in rests]


def _lost_data(run: Run) -> Iterator[RunWarning]:
    """Warns of rows and rollouts that were drawn but never trained on: ungraded, dropped, skipped or masked."""
    for prefix, where in (("train", "training"), ("val", "held-out")):
        if any(errors := _grader_errors(run, prefix)):
            yield RunWarning(
                f"Graders failed on {where} data",
                f"{100 * fmean(errors):.2g}% of rollouts got no grade, and are left out of training and of the means.",
                "The run's log names the first failure of each step. Mend the reward function or those rows.",
            )
        dropped = run.values(f"{prefix}/dropped_prompts")
        if count := sum(dropped if prefix == "train" else dropped[-1:]):  # every validation has the same rows
            yield RunWarning(
                f"Prompts were dropped from the {where} data",
                f"{count:,.0f} did not fit the context.",
                "Raise model.policy.context_length, or use smaller media.",
            )
    if count := sum(run.values("train/skipped_prompts")):
        evidence = f"{count:,.0f} could not be read in training."
        yield RunWarning("Bad rows were skipped", evidence, "The run's log names them, as does `omni check`.")
    if (masked := _late(run, "train/masked_fraction")) and fmean(masked) > 0.25:
        yield RunWarning(
            "Many rollouts are masked",
            f"{fmean(masked):.0%} of recent rollouts were left out of the loss.",
            "Look at model.loss.mask_truncated and model.loss.sequence_error_threshold.",
        )


def _skipped_updates(run: Run) -> Iterator[RunWarning]:
    if skipped := {step: count for step, count in _finite(run, "train/skipped_updates").items() if count}:
        yield RunWarning(
            "Updates were skipped",
            f"{sum(skipped.values()):,.0f} had a loss or gradient that was not finite, last at step {max(skipped)}.",
            "If it happens again, lower model.optimizer.learning_rate.",
        )


def _damage(run: Run) -> Iterator[RunWarning]:
    if broken := {name: step for name, series in run.metrics.items() for step in series if series[step] is None}:
        listing = ", ".join(f"{name} at step {step}" for name, step in list(broken.items())[:3])
        yield RunWarning("Some values are not finite", f"Such as {listing}.", "The curves leave them out.")
    if run.damaged_lines:
        evidence = f"{run.damaged_lines} of its lines cannot be read."
        yield RunWarning("metrics.jsonl is damaged", evidence, "The curves leave them out.")


@dataclass(frozen=True)
class _Trend:
    """A metric's mean over a run's first steps and over as many of its last."""

    early: float
    late: float
    noise: float  # the standard error of their difference

    @property
    def rise(self) -> float:
        return self.late - self.early

    def __str__(self) -> str:
        return f"{self.early:.3g} to {self.late:.3g}"


def _trend(run: Run, metric: str) -> _Trend | None:
    if len(values := run.values(metric)) < _MIN_STEPS:
        return None
    late = _late(run, metric)
    early = values[: len(late)]
    return _Trend(fmean(early), fmean(late), math.sqrt((variance(early) + variance(late)) / len(late)))


def _late(run: Run, metric: str) -> list[float]:
    """A metric's values in the last quarter of the steps: at least 3, and at most 20."""
    values = run.values(metric)
    return values[-min(max(len(values) // 4, 3), 20) :]


def _finite(run: Run, metric: str) -> dict[int, float]:
    """A metric's finite values, by step."""
    return {step: value for step, value in run.metrics.get(metric, {}).items() if value is not None}


def _is_constant(values: list[float]) -> bool:
    """Whether the values differ by no more than rounding."""
    return math.isclose(min(values), max(values), rel_tol=1e-6)


def _solved(run: Run) -> bool:
    return fmean(run.values("train/accuracy")[-3:] or [0]) >= _SOLVED
