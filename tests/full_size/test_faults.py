"""The rehearsal fails on the faults that it is there to find."""

import torch

from omni.modules import ShardingSettings
from omni.modules.families.layers import moe
from omni.modules.sharding import parallel, shard
from tests.full_size.commands import command
from tests.full_size.rehearsal import rehearse


def answer_in_float32_if_starved(rank):
    """As transformers' own experts do. A rank without tokens runs a single row of padding."""
    run = moe.run_experts

    def faulty(experts, stacks, rows, counts):
        answers = run(experts, stacks, rows, counts)
        return answers.float() if len(rows) == 1 else answers

    moe.run_experts = faulty


def skip_the_norms_all_reduce(rank):
    if rank == 2:
        parallel._FullySharded._norm = parallel.Parallel._norm


def leave_a_buffer_on_the_host(rank):
    place = shard._place_whole_parts

    def forgetful(policy, *rest):
        towers = place(policy, *rest)
        policy.decoder.layers[1].mixer.gate.e_score_correction_bias = torch.zeros(128)
        return towers

    shard._place_whole_parts = forgetful


def errors_with(weightless, fault):
    arguments = command("--config clevr.yaml", weightless("four layers of Nemotron Omni"), None)
    reports = rehearse(arguments, 8, ShardingSettings(expert_parallel_size=8), fault)
    assert all(report.error for report in reports)
    return [report.error.splitlines()[-1] for report in reports]


def test_a_starved_rank_that_answers_in_float32(weightless):
    error = errors_with(weightless, answer_in_float32_if_starved)[0]
    assert "kind='all-to-all'" in error
    assert "dtype=torch.bfloat16, shape=(2688,)) on rank 0" in error
    assert "dtype=torch.float32, shape=(2688,)) on rank 1" in error


def test_a_rank_that_skips_a_collective(weightless):
    error = errors_with(weightless, skip_the_norms_all_reduce)[0]
    assert "Mismatch" in error
    assert "dtype=torch.float64" in error
    assert error.endswith("on rank 2")


def test_a_tensor_on_the_wrong_device(weightless):
    assert "several devices" in errors_with(weightless, leave_a_buffer_on_the_host)[0]
