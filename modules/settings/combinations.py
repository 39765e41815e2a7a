"""Refuses options of different groups that make no sense together."""

from omni.modules.errors import require
from omni.modules.settings.objective import AdvantageSettings, LossSettings
from omni.modules.settings.rollout import EngineName, RolloutSettings, ServerSettings
from omni.modules.settings.training import OptimizerSettings


def check_combination(
    rollout: RolloutSettings, advantage: AdvantageSettings, loss: LossSettings, optimizer: OptimizerSettings
) -> None:
    require(
        loss.kl_coefficient or not advantage.kl_in_reward,
        "model.advantage.kl_in_reward needs a model.loss.kl_coefficient above 0. Set one, or turn it off.",
    )
    require(
        not loss.force_on_policy or loss.importance_correction or optimizer.rollouts_per_update is None,
        "With model.loss.force_on_policy, nothing corrects a step's later updates for the weights having moved. "
        "Set model.optimizer.rollouts_per_update to null, or model.loss.importance_correction to true.",
    )
    require(
        rollout.routing_replay != "old_policy" or (optimizer.rollouts_per_update and not loss.force_on_policy),
        "model.rollout.routing_replay `old_policy` takes its routes from the old-policy pass of a step's later "
        "updates. Set model.optimizer.rollouts_per_update and leave model.loss.force_on_policy off, or use `engine`.",
    )


def check_engine(engine: EngineName, rollout: RolloutSettings, server: ServerSettings, loss: LossSettings) -> None:
    require(
        engine != "server" or rollout.routing_replay != "engine",
        "Servers do not return their routes. Set model.rollout.routing_replay to `old_policy`.",
    )
    if rollout.carry_over:
        _check_carry_over(engine, rollout, loss)
    if not rollout.max_age:
        require(not server.in_flight_updates, "model.server.in_flight_updates needs a model.rollout.max_age above 0.")
        return
    require(engine == "server", "A model.rollout.max_age above 0 needs model.engine `server`. Set that, or 0.")
    require(
        loss.importance_correction,
        "With model.rollout.max_age above 0, rollouts come from older weights. Set model.loss.importance_correction.",
    )
    require(
        rollout.dynamic_sampling is None,
        "Dynamic sampling waits for each draw, so it cannot run ahead. Set it to null, or model.rollout.max_age to 0.",
    )


def _check_carry_over(engine: EngineName, rollout: RolloutSettings, loss: LossSettings) -> None:
    require(
        engine != "server",
        "Servers cannot be stopped in the middle of a rollout. Set model.rollout.carry_over to 0, and let them run "
        "ahead with model.rollout.max_age.",
    )
    require(
        loss.importance_correction,
        "With model.rollout.carry_over above 0, rollouts begin under older weights. Set "
        "model.loss.importance_correction.",
    )
    require(
        rollout.routing_replay != "engine",
        "A rollout that is carried over has no one set of routes. Set model.rollout.routing_replay to `old_policy`, "
        "or model.rollout.carry_over to 0.",
    )
