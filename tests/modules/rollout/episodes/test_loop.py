"""How episodes begin and end, what they are asked of an engine, and what a step reports of them."""

import itertools
import threading
from dataclasses import replace

import pytest
import torch

from omni.datamodules import PromptDataModule
from omni.modules import (
    GRPO,
    GuardSettings,
    LossSettings,
    OmniError,
    OptimizerSettings,
    PolicySettings,
    RolloutSettings,
    ShapingSettings,
)
from omni.modules.distributed.ranks import ALONE
from omni.modules.encoding.encoder import Encoder
from omni.modules.engines.torch_engine import TorchEngine
from omni.modules.policy.batching import plain_batch, shared_batch
from omni.modules.rollout.episodes.alone import play_alone
from omni.modules.rollout.progress import Sampling
from omni.modules.training import guards
from omni.modules.types.prompts import Message
from omni.modules.types.rollouts import Routes
from omni.modules.types.samples import Sample
from tests.helpers import (
    Recorder,
    assert_same_gradients,
    gradients_of,
    load_policy,
    picture,
    prompt,
    question,
    quiet_trainer,
)
from tests.modules.rollout.episodes.playing import (
    DIGITS,
    Gallery,
    assert_agrees_on_every_turn,
    call,
    collect,
    echo,
    errors_by_turn,
    play,
    with_tools,
)
from tests.modules.rollout.episodes.scripts import ScriptedEngine, ScriptedGRPO
from tests.recordings import sound

ANSWER = "</think>1"
ECHO = "</think>" + call("echo", text="a")
LOOK = "</think>" + call("look", number=1)


@pytest.fixture(scope="module")
def policy(checkpoint):
    return load_policy(checkpoint("omni"), context_length=4096)


@pytest.fixture
def shop():
    """An environment whose tools fail in every way. It lists its instances."""
    released = threading.Event()

    class Shop:
        instances = []  # noqa: RUF012

        def reset(self, seed):
            self.instances.append(self)
            self.seed, self.bought, self.closed = seed, 0, 0

        def buy(self, count: int):
            """Buys.

            Args:
                count: How many.
            """
            self.bought += count

        def hang(self):
            """Never returns."""
            released.wait()

        def crash(self):
            """Has a bug."""
            raise RuntimeError("the till is broken")

        def close(self):
            self.closed += 1

    yield Shop
    released.set()


def uses(name, **arguments):
    return "</think>" + call(name, **arguments)


def endings(group):
    return [rollout.episode.ending for rollout in group.rollouts]


def test_endless_wrong_and_hanging_calls_all_end_for_a_counted_reason(writer, shop, caplog):
    """Report 54."""
    module = ScriptedGRPO(writer.path, rollout=RolloutSettings(group_size=5, max_turns=3))
    calls = [("buy", {"count": 1}), ("buy", {"count": "many"}), ("hang", {}), ("crash", {})]
    module.scripts = [*([writer.calls(*each)] for each in calls), [writer.says("1")]]
    rows = [{"question": "Shop.", "answer": "1"}]
    data = PromptDataModule(rows, environment=shop, tool_limits={"timeout": 2}, prompts_per_step=1, val_fraction=0)
    recorder = Recorder()
    quiet_trainer(max_steps=1, callbacks=[recorder]).fit(module, datamodule=data)
    (metrics,) = recorder.metrics
    assert endings(recorder.steps[0].groups[0]) == ["max_turns", "max_turns", "timeout", "fault", "answer"]
    expected = {"ended/max_turns": 0.4, "ended/timeout": 0.2, "ended/fault": 0.2, "ended/answer": 0.2}
    expected |= {"turns": 7 / 3, "tool_calls": 4 / 3, "tool_mistake_fraction": 0.5, "reward": 1 / 3}
    assert {name: metrics[f"train/{name}"] for name in expected} == pytest.approx(expected)
    assert (metrics["train/masked_fraction"], "time/tools" in metrics) == (pytest.approx(0.4), True)
    assert sorted(instance.bought for instance in shop.instances) == [0, 0, 0, 0, 2]  # not in its last turn
    assert [instance.closed for instance in shop.instances] == [1] * 5
    assert "Tools or graders failed in 2 of 5 rollouts" in caplog.text


class Keeping(ScriptedGRPO):
    def on_before_optimizer_step(self, optimizer):
        self.gradients = gradients_of(self)


@pytest.mark.parametrize("aggregation", ["token", "sequence"])
def test_a_masked_episode_leaves_the_baseline_and_every_denominator(writer, shop, aggregation):
    """Report 55."""

    def gradients(*scripts):
        settings = {"loss": LossSettings(aggregation=aggregation), "optimizer": OptimizerSettings(max_grad_norm=None)}
        module = Keeping(writer.path, rollout=RolloutSettings(group_size=len(scripts)), **settings)
        module.scripts = scripts
        rows = [{"question": "Shop.", "answer": "1"}]
        data = PromptDataModule(rows, environment=shop, prompts_per_step=1, val_fraction=0)
        quiet_trainer(max_steps=1).fit(module, datamodule=data)
        return module.gradients

    sound_ones = ([writer.calls("buy", {"count": 1}), writer.says("1")], [writer.says("2")])
    masked = [writer.calls("buy", {"count": 2}), writer.calls("crash", {})]
    assert_same_gradients(gradients(*sound_ones, masked), gradients(*sound_ones))


def test_a_run_whose_tools_mostly_fail_stops_and_names_the_fault(policy, shop):
    with pytest.raises(OmniError, match=r"(?s)failed in 2 of 2.*`crash` raised RuntimeError: the till.*Mend the tool"):
        play(policy, [[uses("crash")]] * 2, with_tools(tools=(), environment=shop))
    assert [instance.closed for instance in shop.instances] == [1, 1]


@pytest.mark.parametrize("turn", [0, 1])
@pytest.mark.parametrize("error", [KeyboardInterrupt, OmniError])
def test_sessions_are_closed_when_the_engine_fails(policy, shop, turn, error):
    def fail(request):
        raise error

    with pytest.raises(error):
        play(policy, [[uses("buy", count=1)] * turn + [fail]] * 2, with_tools(tools=(), environment=shop))
    assert [instance.closed for instance in shop.instances] == [1, 1]


def test_a_group_has_one_seed_which_other_prompts_do_not(policy, shop):
    asked = with_tools(tools=(), environment=shop)
    collect(policy, ScriptedEngine(policy, [[ANSWER]]), [asked, asked], 3)
    seeds = sorted(instance.seed for instance in shop.instances)
    assert [len(list(equal)) for _, equal in itertools.groupby(seeds)] == [3, 3]


def test_the_limit_on_tokens_covers_all_turns_and_no_results(policy):
    length = len(policy.family.tokenize(ECHO)) + 1
    cut_off, _ = play(policy, [[ECHO]], max_new_tokens=2 * length + 3)
    used_up, _ = play(policy, [[ECHO]], max_new_tokens=2 * length)
    assert [turn.tokens for turn in cut_off.rollouts[0].episode.turns] == [length, length, 3]
    assert [turn.calls for turn in used_up.rollouts[0].episode.turns] == [1, 0]
    assert endings(cut_off) == endings(used_up) == ["max_tokens"]


def test_an_episode_may_fill_the_context_but_never_exceeds_it(policy):
    roomy, engine = play(policy, [[ECHO, ANSWER]])
    second_start = len(engine.requests[1].prompt)
    for room, turns in ((0, 1), (1, 2)):
        group, _ = play(policy, [[ECHO, ANSWER]], context=second_start + room)
        sample = Sample.of_rollout(group.encoded, group.rollouts[0])
        assert (endings(group), len(group.rollouts[0].episode.turns)) == (["context"], turns)
        assert len(sample.prefix) + len(sample.tail) <= second_start + room
        assert sample.is_target[-1]
    assert endings(roomy) == ["answer"]


def test_the_overlong_penalty_counts_the_context_that_results_have_taken(checkpoint, policy):
    _, engine = play(policy, [[ECHO, ANSWER]], with_tools(tools=[echo]))
    context = len(engine.requests[1].prompt) + 20
    shaping = ShapingSettings(overlong_penalty=1.0, overlong_buffer=0.1)
    settings = {"policy": PolicySettings(context_length=context), "rollout": RolloutSettings(group_size=2)}
    module = ScriptedGRPO(checkpoint("omni"), shaping=shaping, **settings)
    module.scripts = [[ECHO, ANSWER + " #" * 20], [ECHO, ANSWER]]
    rows = [{"question": "What is shown?", "answer": "1"}]
    data = PromptDataModule(rows, tools=[echo], rewards="first_match", prompts_per_step=1, val_fraction=0)
    quiet_trainer(max_steps=1).fit(module, datamodule=data)
    metrics = module.latest_metrics
    assert (metrics["train/reward"], metrics["train/ended/context"], metrics["train/shaped_reward"]) == (1, 0.5, 0.5)


def test_the_start_up_comparison_of_the_shared_path_sees_a_tools_picture(policy, monkeypatch):
    groups = [play(policy, scripts)[0] for scripts in ([[ANSWER]] * 2, [[ANSWER], [ANSWER], [LOOK, ANSWER]])]
    samples = [Sample.of_rollout(group.encoded, rollout) for group in groups for rollout in group.rollouts]
    compared = []
    monkeypatch.setattr(guards, "shared_prompt_fault", lambda _, probes: compared.extend(probes))
    guards.Guard(GuardSettings(), print).compare_paths_once(samples, [policy], ALONE)
    assert [len(probe.tail.media) for probe in compared] == [1, 0]


def test_an_outline_has_the_lengths_and_the_mask_of_its_episode(policy):
    group, _ = play(policy, [[ECHO, LOOK, ANSWER]])
    whole = Sample.of_rollout(group.encoded, group.rollouts[0])
    outline = Sample.of_rollout(group.encoded.outline(), group.rollouts[0].outline())
    assert (outline.tail.is_outline, len(outline.tail)) == (True, len(whole.tail))
    assert torch.equal(outline.is_target, whole.is_target)
    assert torch.equal(whole.targets, group.rollouts[0].ids)


def test_a_result_that_the_model_cannot_take_masks_its_episode(checkpoint):
    def hear():
        """Plays a sound."""
        return sound()

    deaf = load_policy(checkpoint("idefics"))
    group, _ = play(deaf, [[call("hear")], ["1"], ["1"]], with_tools(tools=[hear]))
    assert endings(group) == ["fault", "answer", "answer"]
    assert "a result of turn 1 cannot be encoded: it has a sound" in group.rollouts[0].score.error


def test_the_prompt_and_each_distinct_result_are_run_once(policy, monkeypatch):
    towers = []
    run_tower = policy.run_tower
    monkeypatch.setattr(policy, "run_tower", lambda media: towers.append(media) or run_tower(media))
    scripts = [[LOOK, ANSWER], [LOOK, ANSWER], ["Hm." + LOOK, ANSWER], [uses("look", number=2), ANSWER]]
    _, engine = play(policy, scripts, with_tools(question(1, seed=7)))
    first, *later = engine.requests
    assert (first.count, len(towers), len({request.prompt for request in later})) == (4, 3, 3)
    assert len({request.seed for request in engine.requests}) == 5
    assert len({request.affinity for request in engine.requests}) == 1


def test_the_torch_engine_prefills_a_context_once_for_all_that_share_it(policy):
    _, scripted = play(policy, [["a" + LOOK, ANSWER], ["b" + LOOK, ANSWER]] * 2)
    requests = [replace(request, max_new_tokens=4) for request in scripted.requests[1:]]
    rows = []
    hook = policy.decoder.register_forward_pre_hook(lambda _, __, named: rows.append(named), with_kwargs=True)
    together = TorchEngine(policy).generate(requests, 1.0, seed=0)
    hook.remove()
    assert len(rows[0]["inputs_embeds"]) == 2
    apart = [TorchEngine(policy).generate([request], 1.0, seed=0)[0] for request in requests]
    assert [each[0].ids.tolist() for each in together] == [each[0].ids.tolist() for each in apart]


def test_the_torch_engine_agrees_on_every_turn(policy):
    assert_agrees_on_every_turn(policy, TorchEngine(policy))


def test_a_draw_may_mix_episodes_with_single_replies(policy):
    plain = prompt(question(1), "plain")
    game = with_tools(tools=(), environment=Gallery)
    options = {"max_new_tokens": 64, "stop": DIGITS}
    mixed = collect(policy, TorchEngine(policy), [plain, game, plain], 4, **options).groups
    unmixed = collect(policy, TorchEngine(policy), [plain] * 3, 4, **options).groups
    assert [group.rollouts[0].episode is None for group in mixed] == [True, False, True]
    assert max(len(rollout.episode.turns) for rollout in mixed[1].rollouts) > 1
    for place in (0, 2):
        assert [each.ids.tolist() for each in mixed[place].rollouts] == [
            each.ids.tolist() for each in unmixed[place].rollouts
        ]


def test_later_turns_do_not_overwrite_earlier_routes(writer):
    """Report 53. Each turn reports its own number for all that it has seen."""

    class Numbering(ScriptedEngine):
        def generate(self, requests, temperature, seed):
            (request,) = requests
            ((sample,),) = super().generate(requests, temperature, seed)
            routes = (
                torch.full((length, 1, 1), len(self.requests)) for length in (len(request.prompt), len(sample.ids) - 1)
            )
            return [[replace(sample, routes=Routes(*routes))]]

    engine = Numbering(writer.policy, [[writer.echoes("a"), writer.looks(1), writer.says("1")]])
    (group,) = collect(writer.policy, engine, [with_tools()], 1, routes=True).groups
    (rollout,) = group.rollouts
    first, second, third = (turn.tokens for turn in rollout.episode.turns)
    bridges = [len(observation.encoded) for observation in rollout.observations]
    assert rollout.routes.prompt.flatten().tolist() == [1] * len(group.encoded)
    expected = [1] * (first - 1) + [2] * (bridges[0] + second) + [3] * (bridges[1] + third)
    assert rollout.routes.response.flatten().tolist() == expected


@pytest.mark.parametrize("source", ["engine", "old_policy"])
def test_routes_are_replayed_over_whole_episodes(checkpoint, source):
    rollout = RolloutSettings(group_size=4, max_new_tokens=48, max_turns=3, stop=list(DIGITS), routing_replay=source)
    module = GRPO(checkpoint("omni"), rollout=rollout, optimizer=OptimizerSettings(rollouts_per_update=4))
    data = PromptDataModule(environment=Gallery, prompts_per_step=2, max_val_prompts=2)
    recorder = Recorder()
    trainer = quiet_trainer(max_steps=1, callbacks=[recorder], val_check_interval=1)
    trainer.fit(module, datamodule=data)
    (metrics,) = recorder.metrics
    assert metrics["train/turns"] > 1 and metrics["train/grad_norm"] > 0
    assert metrics["train/token_mult_prob_error"] < 1.0001
    assert trainer.callback_metrics["val/turns"] >= 1


def test_an_opening_joins_the_prompt_and_is_shared(policy):
    group, engine = play(
        policy, [["</think>ab"], ["</think>ab"]], with_tools(tools=(), environment=Gallery), max_turns=1
    )
    assert "What is shown? Go on." in group.encoded.text
    assert [(request.prompt, request.count) for request in engine.requests] == [(group.encoded, 2)]


@pytest.mark.parametrize("kind", ["omni", "qwen3-vl"])
def test_episodes_that_begin_differently_each_get_their_own_prompt(checkpoint, kind, caplog):
    policy = load_policy(checkpoint(kind))
    numbers = itertools.count()

    class Lottery(Gallery):
        def reset(self):
            super().reset()
            number = next(numbers)
            return [f" Ticket {number}", picture(number)]

    asked = with_tools(question(1), tools=(), environment=Lottery, source=f"lottery of {kind}")
    group, engine = play(policy, [["</think>ab"]] * 3, asked, max_turns=2)
    samples = [Sample.of_rollout(group.encoded, rollout) for rollout in group.rollouts]
    for rollout, sample, request in zip(group.rollouts, samples, engine.requests, strict=False):
        turn = Message("user", (*asked.messages[0].parts, *rollout.episode.opening))
        expected = Encoder(policy, 4096, 1024).encode([turn])
        row = sample.prefix.followed_by(sample.tail)
        assert row.ids[: len(expected)].tolist() == request.prompt.ids.tolist() == expected.ids.tolist()
    assert max(float(turn.max()) for episode in errors_by_turn(policy, group) for turn in episode) < 1e-4
    with torch.no_grad():
        torch.testing.assert_close(policy(shared_batch(samples)), policy(plain_batch(samples)), atol=1e-4, rtol=0)
    assert caplog.text.count("begins the rollouts of one group differently") == 1


def test_a_failed_reset_masks_its_episode_alone(policy):
    numbers = itertools.count()

    class Flaky(Gallery):
        def reset(self):
            if next(numbers) == 0:
                raise ConnectionError("no sandbox")
            return super().reset()

    group, engine = play(policy, [["</think>ab"]] * 3, with_tools(tools=(), environment=Flaky), max_turns=1)
    assert sorted(rollout.score.error is None for rollout in group.rollouts) == [False, True, True]
    assert [request.count for request in engine.requests] == [3]


def test_carrying_over_is_refused(checkpoint):
    rollout = RolloutSettings(group_size=2, carry_over=0.5)
    module = GRPO(checkpoint("omni"), rollout=rollout, loss=LossSettings(importance_correction=True))
    with pytest.raises(OmniError, match="carry_over"):
        quiet_trainer(max_steps=1).fit(module, datamodule=PromptDataModule(tools=[echo], val_fraction=0))


def test_one_episode_alone_reports_each_turn_and_closes_its_session(policy, shop):
    turns = []
    engine = ScriptedEngine(policy, [[uses("buy", count=3), ANSWER]])
    asked = with_tools(tools=(), environment=shop)
    rollout = play_alone(Encoder(policy, 4096, 256), engine, asked, Sampling(1, 1.0, 256), 0, turns.append)
    assert (tuple(turns), rollout.text) == (rollout.episode.turns, "<think></think>1")
    assert [(instance.bought, instance.closed) for instance in shop.instances] == [(3, 1)]
