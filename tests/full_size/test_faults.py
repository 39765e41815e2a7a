"""The rehearsal fails on the faults that it is there to find."""

import torch

from omni.modules import ShardingSettings
from omni.modules.distributed.context import Team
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


def expect_a_row_too_many_from_the_team(rank):
    exchange = Team.exchange

    def faulty(team, rows, sent, received):
        return exchange(team, rows, sent, [received[0] + 1, *received[1:]])[1:]

    if rank == 1:
        Team.exchange = faulty


def errors_with(weightless, fault, team_size=1):
    options = f"--config clevr.yaml --model.sharding.context_parallel_size {team_size}"
    arguments = command(options, weightless("four layers of Nemotron Omni"), None)
    reports = rehearse(arguments, 8, ShardingSettings(expert_parallel_size=8, context_parallel_size=team_size), fault)
    assert all(report.error for report in reports)
    return [report.error.splitlines()[-1] for report in reports]


def test_a_starved_rank_that_answers_in_float32(weightless):
    error = errors_with(weightless, answer_in_float32_if_starved)[0]
    assert "kind='all-to-all'" in error
    assert "dtype=torch.bfloat16, shape=(2688,), rows=None) on rank 0" in error
    assert "dtype=torch.float32, shape=(2688,), rows=None) on rank 1" in error


def test_a_rank_that_skips_a_collective(weightless):
    error = errors_with(weightless, skip_the_norms_all_reduce)[0]
    assert "Mismatch" in error
    assert "dtype=torch.float64" in error
    assert error.endswith("on rank 2")


def test_a_team_that_disagrees_on_its_rows(weightless):
    """Its first exchange is in the tuning of Mamba's kernels, where each rank holds a quarter of the 8,192 tokens."""
    error = errors_with(weightless, expect_a_row_too_many_from_the_team, team_size=4)[0]
    assert "group='its team'" in error
    assert "rows=(2048, 2048)) on rank 0" in error
    assert "rows=(2049, 2048)) on rank 1" in error


def test_a_tensor_on_the_wrong_device(weightless):
    assert "several devices" in errors_with(weightless, leave_a_buffer_on_the_host)[0]
