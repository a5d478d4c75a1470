"""A policy that acts on the env's own observations, and how it is stored and loaded."""

import contextlib
import copy
import os
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from graphher_cli.agent.controller import Controller
from graphher_cli.agent.one_task import task_interface
from graphher_cli.config.constructors import policy_constructor
from graphher_cli.config.settings import EnvSettings
from graphher_cli.config.tasks import require_task
from graphher_cli.envs.interface import EnvInterface
from graphher_cli.envs.masks import add_mask
from graphher_cli.envs.outcomes import SuccessRule
from graphher_cli.errors import UsageError
from graphher_cli.pipelines import Call, build_pipeline, pipeline_spec
from graphher_cli.planner.navigator import Navigator
from graphher_cli.policies.base import PipelinePolicy
from graphher_cli.runs.folder import RunFolder
from graphher_cli.runs.migrations import stamped, upgrade
from graphher_cli.spaces.codec import contains_graph, walk
from graphher_cli.spaces.graphs import Batch, has_action_mask, to_tensor
from graphher_cli.spaces.keys import COUNTS, MASK

HELD = "held"  # the entry of `predict`'s state under an action repeat


class Agent:
    """A policy with its pipelines. It takes graphs of any size, since nothing is padded here."""

    env_settings: EnvSettings | None = None  # What the run put around its env. Only `controller` and export need it.

    def __init__(self, policy: PipelinePolicy, interface: EnvInterface, navigator: Navigator | None = None) -> None:
        self.policy, self.interface, self.navigator = policy, interface, navigator
        self._graphs = contains_graph(interface.codec.source)
        self._first_leaf = next(((p, leaf) for p, leaf in walk(interface.codec.source) if leaf.shape is not None), None)

    def __getstate__(self) -> dict[str, Any]:
        env = self.env_settings and self.env_settings.model_dump()
        return stamped({"policy": self.policy, "interface": self.interface, "env": env, "navigator": self.navigator})

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = upgrade("agent", state)
        Agent.__init__(self, state["policy"], state["interface"], state.get("navigator"))
        self.env_settings = EnvSettings.checked(state["env"]) if state.get("env") else None

    def controller(self, task: str | None = None) -> Controller:
        """The policy as a function of the bare env's observation and info. With `env.tasks`, name the `task`."""
        if self.env_settings is None:
            raise UsageError("A controller needs the env section of the run's config.yaml. Restore it, and load again.")
        require_task(self.env_settings.task_names, task)
        if task is None:
            return Controller(self.predict, self.env_settings)
        alone = Agent(self.policy, task_interface(self.interface, task))
        return Controller(alone.predict, self.env_settings.of_task(task))

    def predict(
        self,
        observation: Any,
        state: Any = None,
        episode_start: Any = None,
        deterministic: bool = False,
        action_masks: Any = None,
    ) -> tuple[Any, Any]:
        """SB3's `predict`. Takes one observation, or many: stacked arrays, or a list of observations.

        If the agent `has_state`, pass back the `state` that this returns; None starts afresh.
        If the run's masks came from the env's `action_masks()` or its info, pass them as `action_masks`.
        """
        if has_action_mask(self.interface.codec.space) or action_masks is not None:
            observation = _with_mask(observation, action_masks)
        many = self._unstacked(observation)
        observations = [observation] if many is None else many
        starts = np.full(len(observations), False if episode_start is None else episode_start, bool)
        decide = self._decide_or_hold if self.interface.action_repeat > 1 else self.decide
        actions, state = decide(observations, starts, state, deterministic)
        if many is None:
            return actions[0], state
        return actions if self._graphs else np.array(actions), state

    @property
    def has_state(self) -> bool:
        """Whether an action depends on earlier steps: through an action repeat, a route or a piece with history."""
        has_history = any(piece.has_history for piece in self.interface.env_pipeline.leaves())
        return self.interface.action_repeat > 1 or self.navigator is not None or has_history

    def _decide_or_hold(
        self, observations: list[Any], starts: np.ndarray, state: Any, deterministic: bool
    ) -> tuple[list[Any], Any]:
        """Each env decides at its own time, so the state has its action, that action's age and its history."""
        held = []
        for index, observation in enumerate(observations):
            action, age, history = state[HELD][index] if state and not starts[index] else (None, 0, None)
            if age % self.interface.action_repeat == 0:
                (action,), history = self.decide([observation], starts[[index]], history, deterministic)
            held.append((action, age + 1, history))
        return [copy.copy(action) for action, *_ in held], {HELD: held}

    def decide(
        self, observations: list[Any], starts: np.ndarray, state: Any, deterministic: bool
    ) -> tuple[list[Any], Any]:
        """A new action for each observation, whatever the action repeat, and the history after it."""
        call = Call(not deterministic, episode_start=torch.from_numpy(starts), history=dict(state or {}))
        device = self.policy.device
        arrays = self.interface.observe(observations, call)
        if self.navigator:
            arrays = self.navigator.guide(arrays, call.history, starts)
        batch = Batch({key: to_tensor(v, device) for key, v in arrays.items()})
        with torch.no_grad():
            rows = self.policy.act(batch, deterministic).cpu()
        parts = rows.split(batch[COUNTS][:, 0].tolist()) if self.policy.per_node else rows
        return [self.interface.to_env(part.numpy(), call, row) for row, part in enumerate(parts)], call.history or None

    def _unstacked(self, observation: Any) -> list[Any] | None:
        """The single observations in a batch, or None if `observation` is a single one itself."""
        if self._graphs or self._first_leaf is None:
            return observation if isinstance(observation, list) else None
        if isinstance(observation, list) and observation and isinstance(observation[0], Mapping):
            return observation
        if isinstance(observation, np.ndarray) and observation.dtype.names:
            return list(observation) if observation.ndim else None
        (path, leaf), value = self._first_leaf, observation
        try:
            for name in path:
                value = value[name]
            stacked = np.ndim(value) == len(leaf.shape or ()) + 1
        except (KeyError, IndexError, TypeError, ValueError):
            return None  # Encoding the observation will say what is wrong with it.
        return [_row(observation, index) for index in range(len(value))] if stacked else None


def _with_mask(observation: Any, mask: Any) -> Any:
    if mask is not None:
        return add_mask(observation, mask)
    is_record = isinstance(observation, np.ndarray | np.void) and observation.dtype.names
    if not (isinstance(observation, list) or is_record or (isinstance(observation, Mapping) and MASK in observation)):
        raise UsageError(
            "This policy needs the env's action mask: predict(observation, action_masks=env.action_masks())."
        )
    return observation


def _row(stacked: Any, index: int) -> Any:
    if isinstance(stacked, Mapping):
        return {key: _row(value, index) for key, value in stacked.items()}
    return tuple(_row(value, index) for value in stacked) if isinstance(stacked, tuple) else stacked[index]


def saved_model(model: Any, recipe: dict[str, Any], interface: EnvInterface, rule: SuccessRule) -> dict[str, Any]:
    """All that `agent_from_model` needs to rebuild an algorithm's policy, with a copy of its weights.

    `recipe` is the result of `config.constructors.policy_recipe`.
    """
    # The algorithm, and not the config, may have given the policy these two options.
    given = {"n_critics": model.policy_kwargs.get("n_critics"), "use_sde": model.use_sde}
    return stamped(recipe) | {
        "step": model.num_timesteps,
        "options": recipe["options"] | {name: value for name, value in given.items() if value},
        "interface": interface.to_json(),
        "input_pipeline": pipeline_spec(model.policy.pipeline),
        "success_rule": [rule.key, rule.threshold, rule.registered_threshold],
        "navigator": planner.navigator.get_state() if (planner := getattr(model, "planner", None)) else None,
        "weights": {name: value.to("cpu", copy=True) for name, value in model.policy.state_dict().items()},
    }


def agent_from_model(saved: dict[str, Any], trust_code: bool, env_settings: EnvSettings | None = None) -> Agent:
    """Rebuilds the agent that `saved_model` stored. Code that it names is imported only with `trust_code`."""
    policy_class, arguments = policy_constructor(saved, trust_code=trust_code)
    interface = EnvInterface.from_json(saved["interface"], trust_code)
    with torch.random.fork_rng(devices=[]):  # Drawing the initial weights must not disturb the caller's RNG.
        arguments["pipeline"] = build_pipeline(saved["input_pipeline"], "input", trust_code)
        policy = policy_class(interface.observation_space, interface.action_space, lambda _: 0.0, **arguments)
    policy.load_state_dict(saved["weights"])
    policy.set_training_mode(False)
    agent = Agent(policy, interface, Navigator.from_state(saved["navigator"]) if saved.get("navigator") else None)
    agent.env_settings = env_settings
    return agent


def load(run: str | os.PathLike[str], model: str = "best", trust_code: bool = False) -> Agent:
    """The "best" or "latest" policy of a run. See `graphher_cli.load`."""
    agent = agent_from_model(RunFolder(run).load_model(model), trust_code)
    with contextlib.suppress(UsageError):  # `predict` works without the config.
        agent.env_settings = EnvSettings.checked(RunFolder(run).read_config().get("env", {}), "env.")
    return agent


@contextlib.contextmanager
def torch_threads(count: int) -> Iterator[None]:
    """Gives torch `count` threads within the block. Results depend on that number."""
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)
