"""Runs `omni fit` at full size on simulated GPUs, and reports what each rank did.

Three ranks run, each in its own process. The first has a rollout that fills the context. The second has a short one,
and its experts never get a token. The third has only fillers, and stands for all further ranks.

Under context parallelism the first two share the long rollout. The third is then the first of the next team.
"""

import gc
import logging
import os
import sys
import traceback
from collections import Counter
from dataclasses import dataclass, field, replace
from functools import wraps
from itertools import combinations, count
from multiprocessing.connection import wait

import torch
from lightning.pytorch.strategies import Strategy

from omni.app.fit import fit
from omni.app.options import hardware
from omni.app.options.parser import parse_options
from omni.modules.methods.base import PolicyModule
from omni.modules.methods.grpo import GRPO
from omni.modules.methods.sft import SFT
from omni.modules.policy.policy import Policy
from omni.modules.rollout.callback import RolloutCallback
from omni.modules.sharding.parallel import Parallel
from omni.modules.training.passes import Passes
from omni.modules.training.teachers.scoring import Teachers
from tests.full_size.long_pass import LongPass, measure_long_pass
from tests.full_size.simulation import device, engines, kernels, model
from tests.full_size.simulation.cluster import Cluster
from tests.full_size.simulation.tensors import HELD, PEAK
from tests.full_size.simulation.work import WORK
from tests.processes import FORKED

_HOST_MEMORY = 2 << 40  # that of a DGX H100


@dataclass
class Report:
    """What one rank did."""

    error: str | None = None
    warnings: list[str] = field(default_factory=list)
    collectives: list = field(default_factory=list)
    peaks: dict[str, int] = field(default_factory=dict)  # bytes on the GPU, by phase
    trained: list[tuple[int, bool]] = field(default_factory=list)  # of each pass: its tokens, and whether it shared
    split: list[bool] = field(default_factory=list)  # of each pass: whether its team ran it together
    long_pass: LongPass | None = None  # the first rank's last pass, if that was split
    trained_media: list[int] = field(default_factory=list)  # of each pass: how many of its tokens are features
    # Of each image that the towers encoded while the engine was awake: the engine's calls so far, and its tokens.
    encoded: list[tuple[int, int]] = field(default_factory=list)
    waves: list[int] = field(default_factory=list)  # of each call of the engine: its bytes of embeddings
    metrics: dict[str, float] = field(default_factory=dict)  # of the last step
    received: set[int] = field(default_factory=set)  # how many tokens its experts got, in any layer of any pass
    updated: int = 0  # parameters for which Adam has moments at the end
    refits: list[int] = field(default_factory=list)
    first_mamba_length: int | None = None
    exchanged: int = 0  # the most bytes that it has sent in one all-to-all of objects
    work: Counter = field(default_factory=Counter)  # of the last step, as `WORK` names it
    work_of_last_passes: Counter = field(default_factory=Counter)  # its last update's forward and backward passes


def rehearse(arguments, ranks, sharding, fault=None, most_running=3):
    """The reports of the ranks that ran. `fault` is called with the rank in each process, to break something."""
    running = [rank for rank in (0, 1, max(2, sharding.context_parallel_size)) if rank < ranks][:most_running]
    pipes = {rank: {} for rank in running}
    for first, second in combinations(running, 2):
        pipes[first][second], pipes[second][first] = FORKED.Pipe()
    results = {rank: FORKED.Pipe() for rank in running}
    processes = []
    for rank in running:
        cluster = Cluster(rank, ranks, pipes[rank])
        job = (cluster, arguments, sharding.expert_parallel_size, fault, results[rank][1])
        processes.append(FORKED.Process(target=_run_rank, args=job))
        processes[-1].start()
        for end in (*pipes[rank].values(), results[rank][1]):  # so that a rank's peers notice when it dies
            end.close()
    try:
        assert all(wait([result], timeout=900) for result, _ in results.values()), "the ranks hang"
        return [result.recv() for result, _ in results.values()]
    finally:
        for process in processes:
            process.kill()
            process.join()


def _run_rank(cluster, arguments, expert_parallel_size, fault, result):
    report = Report()
    try:
        simulate(cluster, expert_parallel_size)
        batches = _observe(report)
        _add_a_first_pass()
        if fault:
            fault(cluster.rank)
        trainer = fit(parse_options(arguments, "fit"))
        cluster.meet("the end")
        report.metrics = trainer.lightning_module.latest_metrics
        report.updated = sum(state["exp_avg"].numel() for state in trainer.optimizers[0].state.values())
        _add_counts(report, cluster)
        if cluster.rank == 0 and batches[-1].is_split:
            cluster.leave()
            report.long_pass = measure_long_pass(trainer.lightning_module.policy, batches[-1], cluster)
    except Exception:
        report.error = traceback.format_exc()
    cluster.leave()
    sys.stdout.flush()
    result.send(report)


def _add_counts(report, cluster):
    """As copies, to which later passes add nothing."""
    report.collectives = cluster.collectives.copy()
    report.work = WORK.copy()
    report.exchanged = cluster.exchanged
    report.received = cluster.received.copy()
    report.refits = engines.REFITS
    report.waves = engines.WAVES
    report.first_mamba_length = next(iter(kernels.MAMBA_LENGTHS), None)


def simulate(cluster, expert_parallel_size):
    gc.freeze()  # or every full collection walks through all the libraries
    gc.set_threshold(700, 10, 10)  # Python's own, which decides how long tensors in a cycle stay on the GPU
    torch.set_num_threads(1)
    node, local_rank = divmod(cluster.rank, device.GPUS)
    operators = device.install(local_rank)
    kernels.install()
    engines.install()
    model.install(operators, expert_parallel_size, starves_a_rank=bool(cluster.pipes))
    Strategy.teardown = lambda strategy: None  # it would move every weight to the host
    hardware.host_memory_limit = lambda: _HOST_MEMORY
    if cluster.size > 1:
        os.environ |= {"LOCAL_RANK": str(local_rank), "NODE_RANK": str(node), "WORLD_SIZE": str(cluster.size)}
        cluster.install(operators)


def _add_a_first_pass():
    """In the second step, a sharded update begins with a filler. So its long pass finds the gradients in memory."""
    losses = Passes.losses
    updates = count()

    def with_filler(passes, share, *rest):
        adds = next(updates) and passes.policy.lockstep.is_needed
        return losses(passes, replace(share, loads=[[], *share.loads]) if adds else share, *rest)

    Passes.losses = with_filler


def _observe(report):
    """Fill in the report as the run goes on. Returns a list that gets the batch of each training pass."""
    phase = "load"
    batches = []

    def begin(name):
        nonlocal phase
        report.peaks[phase] = max(report.peaks.get(phase, 0), PEAK["cuda"])
        PEAK["cuda"] = HELD["cuda"]
        phase = name

    def note_pass(policy, batch, *_):
        if torch.is_grad_enabled() and phase == "update":
            batches.append(batch)
            report.split.append(batch.is_split)
            report.trained.append((batch.tokens.ids.numel(), batch.shares_prefixes))
            report.trained_media.append(int(batch.tokens.is_media.sum()))

    def run_and_note_tower(policy, media, run_tower=Policy.run_tower):
        features = run_tower(policy, media)
        if phase == "generate":
            report.encoded.append((len(engines.WAVES), len(features)))
        return features

    Policy.run_tower = run_and_note_tower

    _before(RolloutCallback, "on_train_batch_start", lambda *_: begin("generate"))
    for method in (GRPO, SFT):
        _before(method, "training_step", lambda *_: begin("update"))
        _before(method, "on_train_end", lambda *_: begin("end"))
    score = Teachers.score

    def score_in_a_phase(*args, **kwargs):
        begin("teach")
        scored = score(*args, **kwargs)
        begin("update")
        return scored

    Teachers.score = score_in_a_phase
    _before(Policy, "forward", note_pass)
    _observe_work(report)
    _observe_warnings(report)
    return batches


def _observe_work(report):
    before_passes = {}
    _before(RolloutCallback, "on_train_batch_start", lambda *_: WORK.clear())
    _before(PolicyModule, "update", lambda *_: before_passes.update(work=WORK.copy()))
    _before(
        Parallel, "apply_gradients", lambda *_: setattr(report, "work_of_last_passes", WORK - before_passes["work"])
    )


def _observe_warnings(report):
    handler = logging.Handler(logging.WARNING)
    handler.emit = lambda record: report.warnings.append(record.getMessage())
    logging.getLogger("omni").addHandler(handler)


def _before(owner, name, action):
    method = getattr(owner, name)

    @wraps(method)
    def observed(*args, **kwargs):
        action(*args)
        return method(*args, **kwargs)

    setattr(owner, name, observed)
