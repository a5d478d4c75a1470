"""A run's demonstrations: from their dataset when it starts, and from its own copy when it goes on."""

from functools import partial
from typing import Any

import gymnasium

from graphher_cli.algorithms.cloning import Cloning
from graphher_cli.buffers import EpisodeReplayBuffer
from graphher_cli.buffers.demonstrations import Demonstrations
from graphher_cli.config.capabilities import ALGORITHMS
from graphher_cli.config.constructors import bundled_algorithm
from graphher_cli.config.settings import Settings
from graphher_cli.demos.dataset import Dataset
from graphher_cli.demos.fitting import fit_dataset, through_wrappers
from graphher_cli.demos.loading import echo_columns, load_demonstrations, reward_check
from graphher_cli.envs.goal_wrapper import charge_early_endings
from graphher_cli.envs.interface import EnvInterface
from graphher_cli.errors import UsageError, refusing
from graphher_cli.runs.folder import RunFolder
from graphher_cli.training.probe import Probe

DEFAULT_CLONING = 1000.0


def check_demo_options(settings: Settings) -> None:
    """Refuses `demos` keys that do not suit the algorithm or each other."""
    demos = settings.demos
    if demos.source is None:
        if settings.offline.updates:
            raise UsageError("offline.updates needs a dataset. Name one in demos.source.")
        return
    if settings.on_policy:
        raise UsageError(
            f"algo={settings.algo.name} learns only from its own steps. With demos.source, use buffer=replay or her."
        )
    if demos.cloning and not _clones(settings):
        reason = "has algo.cloning_weight" if _algorithm(settings) == "iql" else "has no actor"
        raise UsageError(f"algo={settings.algo.name} {reason}, so it takes no demos.cloning. Leave that out.")
    if not (demos.share or _first_updates(settings)):
        raise UsageError(
            "With demos.share and demos.pretrain_updates both 0, nothing learns from demos.source. Raise one."
        )


def has_own_copy(settings: Settings) -> bool:
    """Whether the run's folder holds its demonstrations already, so that their dataset is not read again."""
    folder = None if settings.run_dir is None else RunFolder(settings.run_dir)
    return folder is not None and folder.is_run() and bool(folder.read_info().get("demo_steps"))


def checked_demonstrations(
    settings: Settings,
    model: Any,
    env: gymnasium.Env,
    interface: EnvInterface,
    probe: Probe,
    probed: EpisodeReplayBuffer,
    dataset: Dataset | None = None,
) -> Demonstrations | None:
    """The demonstrations for a model that was built from `settings`. Raises `UsageError` if they do not fit.

    `probed` holds the probe's random steps.
    """
    demos = settings.demos
    if demos.source is None:
        return None
    if has_own_copy(settings):
        return Demonstrations.from_state(RunFolder(str(settings.run_dir)).load_demonstrations(), model.replay_buffer)
    with refusing(lambda cause: f"demos.source '{demos.source}' could not be loaded ({cause})."):
        dataset = dataset or fit_dataset(demos.source, env, interface, demos.clip_actions, demos.keys)
        exact = not settings.buffer.options().get("keep_extra_reward")
        check_rewards = reward_check(dataset, interface, env) if exact else None
        if probe.contract is None:  # Hindsight charges for early endings by itself.
            charged = charge_early_endings(env, settings.algo.gamma, settings.env.success_key)
            charge = partial(through_wrappers, charged, env, interface)
            dataset = dataset.map(lambda one: charge(one) if charged is not env and one.terminated[-1] else one)
        loaded = load_demonstrations(dataset, interface, model.replay_buffer, probe.contract, check_rewards)
    if not (demos.shuffle_echoes and _cloning_weight(settings)):
        return loaded
    return loaded._replace(echoes=echo_columns(interface.observation_space, probed.store, loaded.store))


def _algorithm(settings: Settings) -> str:
    return bundled_algorithm(settings.algo.name, settings.algo.target)


def _clones(settings: Settings) -> bool:
    """Whether the `demos` keys for cloning apply. IQL clones every row by itself."""
    return _algorithm(settings) != "iql" and "continuous" in ALGORITHMS[_algorithm(settings)].actions


def _cloning_weight(settings: Settings) -> float:
    return DEFAULT_CLONING * _clones(settings) if settings.demos.cloning is None else settings.demos.cloning


def _first_updates(settings: Settings) -> int:
    return settings.offline.updates or settings.demos.pretrain_updates


def give_demonstrations(
    model: Any, demonstrations: Demonstrations | None, settings: Settings, pretrain: bool = True
) -> None:
    """Has a new model learn from the demonstrations, if there are any."""
    if demonstrations is not None:
        demos, weight = settings.demos, _cloning_weight(settings) * hasattr(model.policy, "actor")
        options = demos.cloning_half_life, demos.return_filter, demos.q_filter, demos.temperature, demos.cloning_floor
        cloning = Cloning(weight, *options) if weight else None
        model.learn_from(demonstrations, demos.share, cloning, _first_updates(settings) * pretrain)


def keep_demonstrations(demonstrations: Demonstrations | None, folder: RunFolder, info: dict[str, Any]) -> None:
    """Copies a new run's demonstrations into its folder, and counts them in `info`, the contents of run.json."""
    if demonstrations is not None and not info.get("demo_steps"):
        folder.save_demonstrations(demonstrations.get_state())
        info |= {"demo_steps": demonstrations.steps, "demo_episodes": len(demonstrations.returns)}


def describe_demonstrations(demonstrations: Demonstrations, settings: Settings) -> str:
    """The line of the table that `check` prints."""
    demos, steps, episodes = settings.demos, demonstrations.steps, len(demonstrations.returns)
    cloning = "IQL's cloning" if _algorithm(settings) == "iql" else "no cloning"
    if weight := _cloning_weight(settings):
        cloning = f"cloning at {weight:g}"
        cloning += " while they are ahead" * demos.return_filter + " where the critic agrees" * demos.q_filter
        for key, columns in (demonstrations.echoes or {}).items():
            cloning += f", blind to the echoes {key}{columns}"
    return (
        f"{steps:,} steps in {episodes:,} episodes; {demos.share:.0%} of each batch, {cloning}, "
        f"{_first_updates(settings):,} updates before the first step"
    )
