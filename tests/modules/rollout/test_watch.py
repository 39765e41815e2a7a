"""What a run says when its responses earn nothing or teach nothing."""

from dataclasses import replace

import pytest
import torch

from omni.datamodules import RewardSettings
from omni.datamodules.grading.environment import WeightedRewards
from omni.modules import Score
from omni.modules.algorithm.metrics import Means, add_rollouts
from omni.modules.rollout.watch import RewardWatch
from omni.modules.types.episodes import Episode, Turn
from omni.modules.types.prompts import Message, Prompt, ToolCall
from omni.modules.types.rollouts import Group, Rollout

FAILED = Score(0.0, False, {"stale": 9.0}, error="timed out", extracted="")


def scored(scores, source="sums", texts=None, truncated=False, environment=None):
    texts = texts or [f"response {number}" for number in range(len(scores))]
    pairs = zip(texts, scores, strict=True)
    rollouts = tuple(Rollout(torch.zeros(2), None, truncated, text=text, score=score) for text, score in pairs)
    return Group(Prompt(f"{source} row", source, (), "72", environment), None, rollouts)


def graded(*texts, reward="exact_alnum", **options):
    """A group as a built-in reward grades it against the answer 72."""
    environment = WeightedRewards([RewardSettings(reward)])
    return scored([environment.grade(text, "72") for text in texts], texts=texts, environment=environment, **options)


def tagged(*answers, **options):
    return graded(*(f"<answer>{answer}</answer>" for answer in answers), **options)


def warnings_of(steps, **options):
    warnings = []
    watch = RewardWatch(warnings.append, **options)
    for groups in steps:
        watch.after_step(groups)
    return warnings, watch


def test_each_figure_is_a_mean_over_the_responses_that_have_it():
    maths = [Score(1.0, True, {"exact": 1.0, "format": 1.0}, extracted="72"), FAILED]
    maths += [
        Score(0.0, False, {"exact": 0.0, "format": 0.0}, extracted=""),
        Score(0.5, False, {"exact": 0.0, "format": 1.0}, extracted="7"),
    ]
    chat = [Score(2.0, parts={"judge": 2.0, "judge/tone": 0.25, "note": "no number"})] * 2
    means = Means()
    add_rollouts(means, [scored(maths, "maths"), scored(chat, "chat"), scored([FAILED, FAILED], "chat")], True)
    found = means.compute()
    parts = {name: value for name, value in found.items() if name.startswith("reward/")}
    assert parts == pytest.approx(
        {"reward/exact": 1 / 3, "reward/format": 2 / 3, "reward/judge": 2, "reward/judge/tone": 0.25}
    )
    assert (found["maths/reward_std"], found["chat/reward_std"], found["reward_std"]) == (0.5, 0, 0.25)
    assert found["no_answer_fraction"] == found["maths/no_answer_fraction"] == pytest.approx(1 / 3)
    assert found["chat/reward/judge"] == 2
    assert not {"chat/no_answer_fraction", "chat/reward/exact"} & found.keys()


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([0.5, 0.7, 0, 0.2], {"accuracy": 0, "partial_score_fraction": 0.75}),
        ([0.1, 0.1, 0.1, 1], {"accuracy": 0.25}),
        ([0, -1, 0, 0.1], {"accuracy": 0}),
    ],
)
def test_an_accuracy_of_zero_from_partial_scores_is_marked_and_raises_no_alarm(values, expected):
    judge = WeightedRewards([RewardSettings(lambda response, answer: float(response))])
    groups = [scored([judge.grade(str(value), "72")]) for value in values]
    means = Means()
    for group in groups:  # as the batches of a validation come
        add_rollouts(means, [group], True)
    found = {name: value for name, value in means.compute().items() if "accuracy" in name or "partial" in name}
    assert found == expected | {f"sums/{name}": value for name, value in expected.items()}
    warnings, watch = warnings_of([])
    watch.add_validation(2 * groups)
    watch.after_validation()
    assert bool(warnings) == (expected == {"accuracy": 0})


@pytest.mark.parametrize(
    ("group", "said"),
    [
        (
            graded("#### 72", "\\boxed{72}", "Answer: 5"),
            ["not in the form", "`exact_alnum` reads the answer in <answer>", "right answer in 4 of 6"],
        ),
        (graded("First, 48", "So we", "Half of", truncated=True), ["cut off at the token limit", "max_new_tokens"]),
        (graded("<think>48", "<think>2", "<think>", truncated=True), ["cut off inside their thinking"]),
        (graded("<think>72", "<think>2", "<think>"), ["never close their thinking"]),
        (graded("", " ", "\n"), ["are empty"]),
    ],
)
def test_missing_answers_are_explained_at_once_and_only_once(group, said):
    assert len(warnings_of([[group, group]])[0]) == 1
    (warning, *later), _ = warnings_of([[group, group]] * 12)
    assert "no answer was found in 6 of 6 responses" in warning
    assert all(words in warning for words in said)
    assert warning.count('reference "72", no answer found') == 3
    assert [len(text.splitlines()) for text in later] == [1]  # that the rewards are flat, too


@pytest.mark.parametrize(
    ("groups", "said"),
    [
        ([tagged(72, "72.", " 72")], "too easy"),
        ([tagged(1, 2, 3)], 'reference "72", extracted "3"'),
        ([tagged(1, 2, 3)], "graded as wrong"),
        ([tagged(72, 72), tagged(1, 1)], "identical"),
        ([tagged(72, "72."), tagged(1, 2)], "always solved or never"),
        ([scored([Score(0.5), Score(0.5), FAILED])], "the same value"),
    ],
)
def test_flat_rewards_are_explained_after_five_steps_and_only_once(groups, said):
    assert warnings_of([groups] * 4)[0] == []
    (warning,) = warnings_of([groups] * 12)[0]
    assert "for 5 steps, no reward has varied" in warning
    assert said in warning


def test_a_mixture_names_the_data_set_that_the_others_would_hide():
    healthy = [tagged(72, 1, source="healthy")] * 7
    (warning,) = warnings_of([[*healthy, tagged(1, 2, source="hard")]] * 6)[0]
    assert "`hard`" in warning
    assert "healthy" not in warning


def test_a_rare_data_set_is_not_blamed_for_a_few_unlucky_groups():
    healthy = [tagged(72, 1, source="healthy")] * 7
    rare = [tagged(72, 1), graded("no", "idea"), *[tagged(1, 2)] * 8]
    warnings, watch = warnings_of([[*healthy, group] for group in rare])
    watch.after_training()
    assert warnings == []


def test_a_run_of_one_step_does_not_end_on_a_silent_zero():
    warnings, watch = warnings_of([[tagged(1, 2)]])
    watch.after_training()
    assert "for 1 step, no reward has varied" in warnings[0]


def test_without_a_group_baseline_rewards_may_differ_between_prompts():
    assert warnings_of([[tagged(72), tagged(1)]] * 6, compares_within_groups=False)[0] == []
    assert len(warnings_of([[tagged(2), tagged(1)]] * 6, compares_within_groups=False)[0]) == 1


def test_a_validation_is_judged_whole_and_by_data_set():
    warnings, watch = warnings_of([])
    for _ in range(2):
        watch.add_validation([graded("no idea", source="fine"), *[tagged(1, source="hard")] * 8])
        watch.add_validation([tagged(72, source="fine"), tagged(1, source="fine"), graded("72", source="bare")])
        watch.after_validation()
    assert [warning.splitlines()[0] for warning in warnings] == [
        "Data set `hard`: none of 8 responses is right in validation.",
        "Data set `bare`: no answer was found in 1 of 1 responses in validation.",
    ]


def test_a_response_is_shown_on_one_short_line_with_its_end():
    text = "Start\n\x1b[2J\ud83d" + "and so on " * 500 + "the end"
    (warning,) = warnings_of([[graded(text)]])[0]
    line = warning.splitlines()[-1]
    assert line.startswith('    "Start\\n\\x1b[2J\\ud83d')
    assert line.endswith('the end"')
    assert len(line) < 300


def played(ending, last="", calls=("zoom(1)", "zoom(2)"), mistakes=0, tools=("zoom",)):
    """Two episodes with the same last turn. Each makes one of `calls` before it, if there are any."""
    group = graded(last, last, truncated=ending in ("context", "max_tokens"))
    calling = Message("assistant", (), (ToolCall("zoom"),))
    starts = [(Turn(call, calling, 1, calls=1, mistakes=mistakes),) for call in calls] or [(), ()]
    episodes = [Episode((*start, Turn(last, Message("assistant", (last,)), 1)), ending) for start in starts]
    rollouts = (replace(rollout, episode=episode) for rollout, episode in zip(group.rollouts, episodes, strict=True))
    return replace(group, prompt=replace(group.prompt, template_kwargs={"tools": tools}), rollouts=tuple(rollouts))


WRONG = "<answer>7</answer>"


@pytest.mark.parametrize(
    ("groups", "said", "unsaid"),
    [
        ([played("max_turns")], "Raise model.rollout.max_turns", "form"),
        ([played("max_turns", WRONG)], "ended by max_turns", "graded as wrong"),
        ([played("context")], "Raise model.policy.context_length", "max_new_tokens"),
        ([played("max_tokens")], "max_new_tokens, which covers all", "context_length"),
        ([played("context"), played("context"), played("max_turns"), played("answer")], "fill the context", "form"),
        ([played("max_turns", mistakes=1)], "16 of 16 tool calls are malformed", "Raise"),
        ([played("answer", WRONG)], "zoom(2)", "identical"),
        ([played("answer", WRONG, calls=["zoom(1)"] * 2)], "identical", "without calling"),
        ([played("answer", WRONG, calls=())], "without calling a tool", "malformed"),
        ([played("environment", WRONG, calls=(), tools=())], "none of 16", "without calling"),
    ],
)
def test_the_cause_of_episodes_goes_by_their_endings_and_all_their_turns(groups, said, unsaid):
    warnings, watch = warnings_of([])
    watch.add_validation(groups * 8)
    watch.after_validation()
    (warning,) = warnings
    assert said in warning
    assert unsaid not in warning
