"""What `omni check` says about answers and the prompts that ask for them."""

import pytest

from omni.app.check.answers import AnswerCheck
from omni.app.check.findings import Findings
from omni.app.check.rows import CheckedRow
from omni.datamodules import RewardSettings
from omni.datamodules.grading.grader import Task

ESSAY = "She packs six jars into each of the seven crates, and so she needs 42 jars in all."


def found(name, answer, prompts=("Use <answer> tags or \\boxed{}.",), row=None, **options):
    findings = Findings(20)
    check = AnswerCheck(findings)
    for prompt in prompts:
        task = Task(answer, row or {}, [{"role": "user", "content": prompt}])
        check.check(CheckedRow("row", task=task, rewards=[RewardSettings(name, options=options, workers=0)]))
    check.finish("set")
    return "\n".join(findings.lines())


@pytest.mark.parametrize("name", ["final_answer", "exact_alnum", "first_match", "math_verify"])
def test_a_long_answer_is_a_warning_until_it_marks_its_final_one(name):
    assert "WARNING: Answers that a response is unlikely to match" in found(name, ESSAY)
    assert "End the answer with a line `#### X`" in found(name, ESSAY)
    assert found(name, f"{ESSAY}\n#### 42") == ""


def test_several_lines_are_a_warning_only_where_all_must_match():
    assert "unlikely to match" in found("final_answer", "6 * 7\n42")
    assert found("code_jaccard", f"{ESSAY}\n{ESSAY}") == ""


@pytest.mark.parametrize("name", ["final_answer", "multiple_choice"])
@pytest.mark.parametrize("answer", ["b", "A, B", ESSAY])
def test_a_choice_is_tried_by_its_letters(name, answer):
    assert found(name, answer, row={"options": ["none", ESSAY]}) == ""


@pytest.mark.parametrize(
    ("name", "options", "asking", "named"),
    [
        ("exact_alnum", {}, "Reply in <answer></answer>.", "<answer></answer>"),
        ("math_expr", {"tag": "final"}, "Reply in final tags.", "<final></final>"),
        ("format", {}, "Reply in <think> and <answer> tags.", "<think></think>"),
        ("geo3k", {}, "Reply in \\boxed{}.", "\\boxed{}"),
        ("multiple_choice", {"options": "AB"}, "Reply with a letter.", "a capital letter"),
    ],
)
def test_some_prompt_must_ask_for_the_form(name, options, asking, named):
    warning = found(name, "B", ["Which?", "And now?"], **options)
    assert "WARNING: Prompts that never ask for the form that their reward reads (1)" in warning
    assert named in warning
    assert found(name, "B", ["Which?", asking, "And now?"], **options) == ""


@pytest.mark.parametrize("name", ["final_answer", "math_verify", "first_match"])
def test_a_reward_that_reads_a_plain_reply_needs_no_request(name):
    assert found(name, "3", ["How many?"]) == ""


@pytest.mark.parametrize(
    ("reward", "answer", "said"),
    [
        (lambda completions, gold: [each[0]["content"] == gold[0] for each in completions], "7", ""),
        (lambda completions, gold: [0 for _ in completions], "7", "gives 0"),
        (lambda completions, gold: [None for _ in completions], "7", ""),
        (lambda completion_ids, **kwargs: [-len(ids) for ids in completion_ids], "7", ""),
        (lambda completions, **kwargs: [0 for _ in completions], "", ""),
        (lambda completions, **kwargs: [0], "", "returned a list of 1 for 3 completions"),
        (lambda data_source, solution_str, ground_truth: {"score": 0.3, "acc": solution_str == ground_truth}, "7", ""),
        (lambda response, answer: 0.5, "7", ""),
        (lambda response, answer: 0.1, "7", "gives 0.1"),
    ],
)
def test_rewards_for_trl_and_verl_are_tried_too(reward, answer, said):
    lines = found(reward, answer, row={"gold": "7"})
    assert said in lines if said else not lines
