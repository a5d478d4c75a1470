"""Turns sections of the settings into the classes and checked arguments of an algorithm, a policy and a buffer."""

import pkgutil
from collections.abc import Set
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.noise import (
    ActionNoise,
    NormalActionNoise,
    OrnsteinUhlenbeckActionNoise,
)
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.utils import LinearSchedule

from graphher_cli.algorithms.common import PipelineAlgorithm
from graphher_cli.algorithms.exploration import VariedNoise
from graphher_cli.config.capabilities import ALGORITHMS, BUFFERS, POLICIES
from graphher_cli.config.instantiating import has_target, instantiate, require_instance, schedule
from graphher_cli.config.limits import require_modest_network
from graphher_cli.config.settings import AlgoSettings, BufferSettings, PolicySettings
from graphher_cli.errors import UsageError, brief, suggest
from graphher_cli.importing import checked_arguments, constructor_arguments, import_target
from graphher_cli.spaces.graphs import NodeRows

# A config cannot set these arguments: they come from its other sections, or YAML cannot express them.
WIRED = {
    *("policy", "env", "seed", "device", "verbose", "tensorboard_log", "stats_window_size", "_init_setup_model"),
    *("policy_kwargs", "replay_buffer_class", "replay_buffer_kwargs", "rollout_buffer_class"),
    *("rollout_buffer_kwargs", "learner_pipeline", "optimize_memory_usage"),
    *("observation_space", "action_space", "lr_schedule", "pipeline", "optimizer_class", "squash_output"),
    "network",
}
# The algorithm passes these on to its policy and its buffer.
SET_BY_ALGORITHM = {"buffer_size", "n_envs", "n_steps", "gamma", "use_sde", "success_key"}
NAMED_CLASSES = ("activation_fn", "features_extractor_class")  # YAML gives these by name.
# A saved policy may name layers of these modules without being trusted.
TRUSTED_LAYER_MODULES = ("", "torch_geometric.nn", "torch_geometric.nn.conv")
TRUSTED_EXTRACTOR_MODULE = "stable_baselines3.common.torch_layers"
NOISE = "action_noise"
SCHEDULES = ("learning_rate", "clip_range", "clip_range_vf")


class Constructor(NamedTuple):
    """A class, and the keyword arguments that the config gives it."""

    cls: Any
    arguments: dict[str, Any]


def algorithm_class(name: str, target: str | None = None) -> Any:
    """The class that `algo._target_` names or, without one, the bundled algorithm `name`."""
    if target is None and name not in ALGORITHMS:
        raise UsageError(f"Unknown algo '{name}'. {suggest(name, ALGORITHMS)} Your own class needs algo._target_.")
    return import_target(str(target or ALGORITHMS[name].target), PipelineAlgorithm)


def bundled_algorithm(name: str, target: str | None) -> str:
    """The name in `ALGORITHMS` that says what an algorithm can do: its own, or that of its nearest base class."""
    if name in ALGORITHMS:
        return name
    rows = {algorithm_class(row): row for row in ALGORITHMS}
    for base in algorithm_class(name, target).__mro__:
        if base in rows:
            return rows[base]
    raise UsageError(
        f"'{target}' extends no bundled algorithm, so it is unknown which buffers and actions it takes. "
        f"Set algo.name to the one that it is like: {', '.join(ALGORITHMS)}."
    )


def _settable(cls: type, also_wired: Set[str] = frozenset()) -> dict[str, tuple[Any, bool]]:
    return {name: kind for name, kind in constructor_arguments(cls).items() if name not in WIRED | also_wired}


def algorithm_constructor(algo: AlgoSettings, n_envs: int, actions: spaces.Space | None) -> Constructor:
    """The algorithm's class, and its arguments other than those in `WIRED`.

    `actions` is the policy's space. Without it, the action noise is left out.
    """
    cls = algorithm_class(algo.name, algo.target)
    bundled = bundled_algorithm(algo.name, algo.target)
    options = algo.options("final_learning_rate", "_target_", *[NOISE] * (actions is None))
    accepted = _settable(cls)
    for name, value in options.items():
        if name in accepted and has_target(value):
            options[name] = _algorithm_part(name, value, actions)
    arguments = checked_arguments(accepted, options, "algo", f"algo={algo.name}", finite=algo.target is None)
    if algo.final_learning_rate is not None:
        if isinstance(algo.learning_rate, dict):
            raise UsageError("algo.learning_rate is a schedule already. Set algo.final_learning_rate=null.")
        arguments["learning_rate"] = LinearSchedule(algo.learning_rate, algo.final_learning_rate, 1.0)
    if n_envs > 1 and isinstance(algo.train_freq, tuple) and algo.train_freq[1] == "episode":
        raise UsageError("algo.train_freq in episodes needs n_envs=1. Give it in steps.")
    if bundled == "ppo" and 1 in (algo.batch_size, (algo.n_steps or 0) * n_envs):
        raise UsageError("PPO normalises advantages over a batch. Set algo.batch_size and algo.n_steps above 1.")
    if ALGORITHMS[bundled].on_policy and isinstance(algo.ent_coef, str):
        raise UsageError(f"algo.ent_coef must be a number for algo={algo.name}.")
    return Constructor(cls, arguments)


def _algorithm_part(name: str, spec: Any, actions: Any) -> Any:
    """The object for an argument of the algorithm that the config gives by `_target_`."""
    if name == NOISE:
        return _action_noise(spec, actions)
    if name in SCHEDULES and isinstance(spec, dict):
        return schedule(spec, f"algo.{name}")
    return instantiate({name: spec}, f"algo.{name}")[name]


def _action_noise(spec: dict[str, Any], actions: spaces.Space) -> ActionNoise:
    """SB3's own noises need arrays, so their numbers are spread over the action's shape."""
    key, shape = f"algo.{NOISE}", actions.shape or ()
    if isinstance(actions, NodeRows):
        raise UsageError(f"{key} has a fixed size, and an action per node has not. Use algo.exploration_noise.")
    build = instantiate(spec | {"_partial_": True}, key)
    try:
        arrays = {}
        if build.func in (NormalActionNoise, OrnsteinUhlenbeckActionNoise, VariedNoise):
            given = {"mean": 0.0} | build.keywords
            names = [name for name in ("mean", "sigma", "initial_noise") if given.get(name) is not None]
            arrays = {name: np.full(shape, given[name], float) for name in names}
        return require_instance(ActionNoise, build(**arrays), key)
    except UsageError:
        raise
    except Exception as error:  # A user's class can raise anything.
        raise UsageError(
            f"Cannot build {key} for actions of shape {shape} ({brief(error)}). Check its arguments."
        ) from error


def policy_class(algo: str, policy: str, target: str | None = None) -> Any:
    """The class that an algorithm uses for the policy of this name. `target` is `algo._target_`."""
    return algorithm_class(algo, target).policy_aliases[POLICIES[policy].alias]


def policy_recipe(policy: PolicySettings, algo: AlgoSettings) -> dict[str, Any]:
    """The policy as plain data, which a saved model holds and `policy_constructor` reads.

    It names a user's code only if the policy needs it, so a run of a user's algorithm usually loads without trust.
    """
    bundled = bundled_algorithm(algo.name, algo.target)
    cls = policy_class(algo.name, policy.name, algo.target)
    accepted = {
        name: (str, False) if name in NAMED_CLASSES else kind
        for name, kind in cls.accepted_arguments(policy.name).items()
        if name not in WIRED | SET_BY_ALGORITHM
    }
    options = policy.options("action")
    if isinstance(layer := options.get("layer"), dict):
        options |= {"layer": layer.pop("_target_", None), "layer_kwargs": layer}
    options = checked_arguments(accepted, options, "policy", f"policy={policy.name} with algo={algo.name}", finite=True)
    sizes = options.get("net_arch") or [options.get("width", 0)] * (options.get("depth", 0) + 1)
    for widths in sizes.values() if isinstance(sizes, dict) else [sizes]:
        require_modest_network(widths, copies=options.get("n_critics", 1))
    recipe = {"algo": bundled, "policy": policy.name, "options": options}
    if cls is not policy_class(bundled, policy.name):
        recipe["policy_class"] = f"{cls.__module__}.{cls.__name__}"
    return recipe


def policy_constructor(recipe: dict[str, Any], *, trust_code: bool) -> Constructor:
    """The policy of a recipe or a saved model. Without `trust_code`, one that names a user's code is refused."""
    arguments = {**recipe["options"], "network": recipe["policy"]}
    layer = arguments.get("layer", "")
    if not trust_code and layer.rpartition(".")[0] not in TRUSTED_LAYER_MODULES:
        raise UsageError(f"This run needs the code '{layer}'. If you trust the run, pass trust_code=True.")
    if "activation_fn" in arguments:
        arguments["activation_fn"] = getattr(torch.nn.modules.activation, arguments["activation_fn"])
    if name := arguments.get("features_extractor_class"):
        trusted = trust_code or name.rpartition(".")[0] == TRUSTED_EXTRACTOR_MODULE
        arguments["features_extractor_class"] = import_target(name, BaseFeaturesExtractor, trusted)
    if has_target(kwargs := arguments.get("features_extractor_kwargs", {})):
        if not trust_code:
            raise UsageError(
                "This run's features_extractor_kwargs name code. If you trust the run, pass trust_code=True."
            )
        arguments["features_extractor_kwargs"] = instantiate(kwargs, "policy.features_extractor_kwargs")
    if "policy_class" in recipe:
        return Constructor(import_target(recipe["policy_class"], BasePolicy, trust_code), arguments)
    return Constructor(policy_class(recipe["algo"], recipe["policy"]), arguments)


def buffer_constructor(buffer: BufferSettings, success_key: str | None) -> Constructor:
    """The buffer's class, which is None for SB3's own rollout buffer, and its arguments."""
    row = BUFFERS[buffer.name]
    cls: Any = pkgutil.resolve_name(row.target) if row.target else None
    accepted = {} if row.on_policy else _settable(cls, SET_BY_ALGORITHM)
    arguments = checked_arguments(accepted, buffer.options(), "buffer", f"buffer={buffer.name}", finite=True)
    return Constructor(cls, arguments | ({"success_key": success_key} if row.hindsight else {}))


def hindsight_keys() -> set[str]:
    """The keys of `buffer` that `her` takes and `replay` does not."""
    her, replay = (pkgutil.resolve_name(str(BUFFERS[name].target)) for name in ("her", "replay"))
    return constructor_arguments(her).keys() - constructor_arguments(replay).keys()
