"""With `reduce_once`, an update's reductions do not grow with its passes. test_ranks.py compares the gradients."""

from torch.distributed.fsdp._fully_shard import _fsdp_param_group

from omni.modules import FSDP2Strategy, PolicySettings, ShardingSettings
from tests import processes
from tests.helpers import fit_given_rollouts, question

SPECS = [(question(), [(9, number % 2) for number in range(6)])]


def count_reductions(path):
    calls = []
    reduce = _fsdp_param_group.foreach_reduce
    _fsdp_param_group.foreach_reduce = lambda *args, **named: calls.append(1) or reduce(*args, **named)
    counts = []
    for reduce_once in (False, True):
        calls.clear()
        trainer = {"devices": 2, "strategy": FSDP2Strategy()}
        settings = {
            "policy": PolicySettings(micro_batch_tokens=1),
            "sharding": ShardingSettings(reduce_once=reduce_once),
        }
        fit_given_rollouts(path, SPECS, trainer, **settings)
        counts.append(len(calls))
    assert counts[0] == 3 * counts[1] > 0  # each rank runs three passes


def test_three_passes_are_reduced_once(checkpoint):
    assert processes.finish(processes.start(count_reductions, checkpoint("llama"), ranks=2)) == 0
