"""The second step of a run: building its envs, pipelines and model from the settings."""

import contextlib
import copy
from collections.abc import Sequence
from functools import partial
from typing import Any

import gymnasium
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecEnv

from graphher_cli.config import constructors
from graphher_cli.config.capabilities import POLICIES
from graphher_cli.config.environment import build_env, build_tasks
from graphher_cli.config.settings import Settings
from graphher_cli.envs.adapter import AdaptedEnv, interface_for
from graphher_cli.envs.goal_wrapper import charge_early_endings
from graphher_cli.envs.interface import EnvInterface
from graphher_cli.envs.outcomes import OutcomeRecorder, SuccessRule
from graphher_cli.envs.seeding import TRAINING, SeededEpisodes
from graphher_cli.envs.timing import PastSuccess, TrainingLimit, with_repeat
from graphher_cli.envs.vector import RecordVecEnv, SharedMemoryVecEnv
from graphher_cli.envs.vector.task_tracker import TaskTracker, held_tasks
from graphher_cli.envs.vector.tracker import EpisodeTracker
from graphher_cli.errors import UsageError
from graphher_cli.pipelines import EntityGraph, Normalise, Pipeline, RelaySlots, build_pipeline
from graphher_cli.pipelines.task_code import TaskCode
from graphher_cli.spaces.graphs import has_graph
from graphher_cli.training.callbacks import CollectingLogger
from graphher_cli.training.curriculum import StagedEnv, stage_env


class LentEnv(gymnasium.Wrapper):
    """The evaluation env while it also trains. Its owner closes it."""

    def close(self) -> None:
        """Leaves the env open."""


def build_interface(settings: Settings, env: gymnasium.Env, *, rescale: bool, resuming: bool) -> EnvInterface:
    """The translation between `env` and the algorithm.

    With `rescale`, a wide or off-centre box of actions is shown to the policy as [-1, 1].
    """
    return interface_for(
        env,
        settings.env.max_nodes,
        settings.env.max_edges,
        action=settings.policy.action,
        env_pipeline=settings.pipeline.env,
        action_pipeline=settings.pipeline.action,
        rescale_wide_actions=rescale,
        mask_actions=bool(settings.env.mask_actions) if resuming else settings.env.mask_actions,
        for_cnn=POLICIES[settings.policy.name].reads_images,
        action_repeat=int(settings.env.action_repeat),
    )


def build_input_pipeline(settings: Settings, interface: EnvInterface, env: gymnasium.Env) -> Pipeline:
    """The policy's input pipeline. For a graph policy on a flat env, it gains the env's `entity_graph`."""
    pipeline = build_pipeline(settings.pipeline.input, "input")
    if settings.env.task_names and not any(isinstance(piece, TaskCode) for piece in pipeline.leaves()):
        pipeline.append(TaskCode(), "task_code")
    pipeline.bind(env)
    may_add_graph = POLICIES[settings.policy.name].reads_graphs and settings.env.entity_graph
    if may_add_graph and not _gives_graph(pipeline, interface.observation_space):
        layout = build_pipeline({"entity_graph": settings.env.entity_graph}, "input").remove(0)
        layout.bind(env)
        if any(isinstance(piece, Normalise) for piece in pipeline):
            pipeline.insert_before(Normalise, layout)
        else:
            pipeline.append(layout)
    if "relay" in settings.buffer.options() and not any(isinstance(piece, RelaySlots) for piece in pipeline.leaves()):
        raise UsageError("buffer.relay needs pipeline.input.relay_slots='{after:relative_goal}'.")
    return pipeline


def _gives_graph(pipeline: Pipeline, space: spaces.Dict) -> bool:
    with contextlib.suppress(UsageError):  # A piece may be waiting for the graph that is about to be added.
        return has_graph(copy.deepcopy(pipeline).output_space(space))
    return has_graph(space) or any(isinstance(piece, EntityGraph) for piece in pipeline.leaves())


def wrap_for_training(
    env: gymnasium.Env,
    interface: EnvInterface,
    rule: SuccessRule,
    seed: int,
    index: int,
    stream: int = TRAINING,
    info_keys: Sequence[str] = (),
    gamma: float | None = None,
    limit: int | None = None,
) -> gymnasium.Env:
    """Adds what training needs of each env: outcomes, flat or padded arrays, and a seed for every episode.

    With `gamma`, an episode that ends away from its goal is charged for the steps that it has avoided. `limit`
    truncates episodes. The checks' trials repeat no action, so that their steps are bounded before a repeat is chosen.
    """
    repeat = interface.action_repeat if stream == TRAINING else 1
    env = with_repeat(OutcomeRecorder(TrainingLimit(env, limit, repeat), rule, info_keys), repeat)
    if gamma is not None:
        env = charge_early_endings(env, gamma, rule.key)
    return SeededEpisodes(AdaptedEnv(env, interface), seed, index, stream)


def build_envs(
    settings: Settings, interface: EnvInterface, rule: SuccessRule, first: LentEnv | None = None
) -> EpisodeTracker:
    """The training envs, in this process or in workers. If `first` is given, env 0 is that one."""
    variants, names = settings.env.per_env_kwargs or [{}], settings.env.task_names
    gamma = settings.charged_gamma

    def build(index: int) -> gymnasium.Env:
        kwargs = variants[index % len(variants)]
        if first is not None and index == 0:
            env: gymnasium.Env = first
        elif settings.curriculum:
            env = StagedEnv(partial(stage_env, settings, kwargs))
        elif names:
            env = build_tasks(settings.env, held_tasks(names, settings.n_envs, index), settings.seed, **kwargs)
        else:
            env = build_env(settings.env, settings.seed, **kwargs)
        if settings.env.train_past_success:
            env = PastSuccess(env, rule.key)
        keys, limits = settings.log.info_keys, settings.env.training_episode_steps
        limit = limits[index % len(limits)] if isinstance(limits, list) else limits
        return wrap_for_training(env, interface, rule, settings.seed, index, TRAINING, keys, gamma, limit)

    vectorise = SharedMemoryVecEnv if settings.workers else RecordVecEnv
    envs = vectorise([partial(build, index) for index in range(settings.n_envs)])
    return TaskTracker(envs, names) if names else EpisodeTracker(envs)


def build_model(
    settings: Settings, envs: VecEnv, input_pipeline: Pipeline, device: str, local_env: gymnasium.Env | None = None
) -> Any:
    """The algorithm, with its policy and its buffer. Hindsight may need `local_env` for its rewards."""
    algorithm = constructors.algorithm_constructor(settings.algo, settings.n_envs, envs.action_space)
    policy = constructors.policy_constructor(
        constructors.policy_recipe(settings.policy, settings.algo), trust_code=True
    )
    buffer = constructors.buffer_constructor(settings.buffer, settings.env.success_key)
    if local_env is not None and settings.relabels_in_own_env:
        buffer.arguments["env"] = local_env
    kind = "rollout" if settings.on_policy else "replay"
    model = algorithm.cls(
        policy.cls,
        envs,
        policy_kwargs=policy.arguments | {"pipeline": input_pipeline},
        learner_pipeline=settings.pipeline.learner,
        seed=settings.seed,
        device=device,
        **{f"{kind}_buffer_class": buffer.cls, f"{kind}_buffer_kwargs": buffer.arguments},
        **algorithm.arguments,
    )
    model.set_logger(CollectingLogger(None, []))
    return model
