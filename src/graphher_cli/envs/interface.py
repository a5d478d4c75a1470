"""The one place that turns an env's observations into ours, and a policy's actions into the env's."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import gymnasium
import numpy as np
import torch
from gymnasium import spaces

from graphher_cli.errors import UsageError
from graphher_cli.pipelines import Call, Pipeline, build_pipeline, pipeline_spec
from graphher_cli.pipelines.actions import RescaleAction
from graphher_cli.pipelines.array_graph import ArrayGraph
from graphher_cli.pipelines.observations import Recentre
from graphher_cli.pipelines.spec import Spec
from graphher_cli.runs.migrations import stamped, upgrade
from graphher_cli.spaces.codec import LEAF_TYPES, Arrays, ObservationCodec, has_kinds
from graphher_cli.spaces.graphs import (
    ActionMask,
    NodeChoice,
    NodeRows,
    Rows,
    has_action_mask,
    has_graph,
    require_mask_kept,
    row_shape,
    to_tensor,
)
from graphher_cli.spaces.keys import ACTION, EDGES, MASK, NODES
from graphher_cli.spaces.serialise import space_from_json, space_to_json
from graphher_cli.spaces.values import env_action

NO_BOUND = 1e9  # an action bound this large stands for "unbounded", as the largest int32 or float32 does
UNIT_SCALE = (0.1, 3.0)  # the half-widths of the action ranges that a standard normal explores well


def is_bounded(box: spaces.Box) -> bool:
    """Whether all of an action space's bounds are meant as limits."""
    return bool(np.all(np.abs([box.low, box.high], dtype=float) < NO_BOUND))


def needs_rescaling(space: spaces.Space) -> bool:
    """Whether a standard normal, which PPO and A2C start from, would miss most of this action range."""
    if not isinstance(space, spaces.Box) or space.dtype.kind != "f" or not is_bounded(space):
        return False
    centre, half_width = (space.high + space.low) / 2, (space.high - space.low) / 2
    suited = (np.abs(centre) <= half_width / 2) & (half_width >= UNIT_SCALE[0]) & (half_width <= UNIT_SCALE[1])
    return not np.all(suited | (half_width == 0))


def _policy_space(space: spaces.Space) -> spaces.Space:
    """Returns the form of a leaf that policies act in: choices counted from 0 along one axis, or floats."""
    if isinstance(space, spaces.Discrete):
        return spaces.Discrete(space.n)
    if isinstance(space, spaces.MultiDiscrete):
        return spaces.MultiDiscrete(space.nvec.ravel())
    if isinstance(space, spaces.MultiBinary):
        return spaces.MultiBinary(spaces.flatdim(space))
    if isinstance(space, spaces.Box) and space.dtype.kind != "f":
        return spaces.Box(space.low.astype(np.float32), space.high.astype(np.float32), space.shape)
    return space


def _usual_action(observations: spaces.Space, actions: spaces.Space, builder: ArrayGraph | None) -> str:
    """What `action="auto"` stands for."""
    if not isinstance(actions, spaces.Discrete):
        return "per_node" if isinstance(actions, spaces.Sequence) else "graph"
    leaves = ObservationCodec(observations).space.spaces
    if builder is None:
        return "node" if isinstance(leaves.get(MASK), NodeRows) else "graph"
    nodes = leaves.get(builder.nodes[0])
    return "node" if nodes is not None and (nodes.shape or ())[:1] == (actions.n,) else "graph"


class EnvInterface:
    """Holds the env and action pipelines. Training, `load` and export all go through one of these.

    `action` is "graph" (one action for the whole observation), "per_node", "node" (the choice of one
    node) or "auto". That is per_node for a Sequence action space, node for a Discrete one whose mask is a Sequence or
    that has a choice for each node of an `array_graph` piece, and graph otherwise.

    With `rescale_wide_actions`, a range that `needs_rescaling` gets a `rescale_action` piece in front of the
    action pipeline, unless `action_pipeline` names that piece, if only as null.

    With `mask_actions`, the observation's `action_mask` limits a Discrete or MultiDiscrete action, and is no feature.
    A mask for each node serves the choice of a node. With any other action it is refused, unless `mask_actions` is
    False. With `for_cnn`, the env pipeline keeps pictures as pictures.

    The policy decides once in `action_repeat` env steps, and the pipelines see only the steps at which it does.
    """

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        action: str = "auto",
        max_nodes: int = 1,
        max_edges: int = 1,
        env_pipeline: Spec | Pipeline | None = None,
        action_pipeline: Spec | Pipeline | None = None,
        env: gymnasium.Env | None = None,
        rescale_wide_actions: bool = False,
        mask_actions: bool | None = None,
        for_cnn: bool = False,
        action_repeat: int = 1,
    ) -> None:
        self.action_repeat = action_repeat
        self.env_observation_space = observation_space
        self.env_action_space = action_space
        self.env_pipeline = build_pipeline(env_pipeline, "env")
        self.for_cnn, self._limits = for_cnn, {"max_nodes": max_nodes, "max_edges": max_edges}
        if for_cnn:
            self.env_pipeline.prepare_for_cnn()
        builder = next((piece for piece in self.env_pipeline.leaves() if isinstance(piece, ArrayGraph)), None)
        self.action = action = _usual_action(observation_space, action_space, builder) if action == "auto" else action
        self.codec = ObservationCodec(observation_space, max_nodes, max_edges, action == "node" and builder is None)
        if builder is not None:
            builder.chooses_node = action == "node"
            self.codec.free_keys = builder.keys
        if action != "node" and mask_actions is not False and isinstance(self.codec.space.spaces.get(MASK), Rows):
            raise UsageError(
                f"The observation's '{MASK}' has a value for each node, which only policy.action=node can obey. Use "
                "that, give the mask another name to make it a feature, or set env.mask_actions=false to ignore it."
            )
        if action_repeat > 1 and (mask_actions or action == "node"):
            raise UsageError("A choice that is held may no longer be allowed or exist. Set env.action_repeat=1.")
        if mask_actions and action != "node":
            self.codec.space[MASK] = self._mask_space()
        self.action_pipeline = build_pipeline(action_pipeline, "action")
        if env is not None:
            self.env_pipeline.bind(env)
            self.action_pipeline.bind(env)
        self.observation_space = self.env_pipeline.output_space(self.codec.space)
        require_mask_kept(self.codec.space, self.observation_space, "env")
        # If a piece made the graph, the env still takes one flat action, which is the nodes' rows end to end.
        self._flat_rows = action == "per_node" and not has_graph(self.codec.space)
        if action == "per_node" and builder is not None and (builder.present or builder.padding is not None):
            raise UsageError(f"An action per node needs every node. Remove present and padding from '{builder.name}'.")
        # Action pieces are fitted backwards, from the env's space to the one that the policy acts in.
        policy_actions = self.action_pipeline.input_space(spaces.Dict({ACTION: self._padded_action_space()}))
        named = action_pipeline if isinstance(action_pipeline, Mapping) else self.action_pipeline.names
        if rescale_wide_actions and "rescale_action" not in named and needs_rescaling(policy_actions[ACTION]):
            self.action_pipeline.prepend(RescaleAction())
            policy_actions = self.action_pipeline[0].input_space(policy_actions)
        self.action_pipeline.output_space(policy_actions)
        self.action_space = policy_actions[ACTION]

    def _mask_space(self) -> ActionMask:
        mask: Any = self.codec.space.spaces.get(MASK)
        actions = self.env_action_space
        has_choices = isinstance(actions, spaces.Discrete | spaces.MultiDiscrete)
        if mask is None or not has_choices or mask.shape != (spaces.flatdim(actions),):
            raise UsageError(
                f"The observation's '{MASK}' needs one value for each choice of {actions}, but is {mask}. Make the two "
                "agree, or set env.mask_actions=false to read it as a feature."
            )
        return ActionMask(0, 1, mask.shape, mask.dtype)

    def require_fit(self, env: gymnasium.Env, fix: str) -> None:
        """Raises a `UsageError` that ends with `fix`, unless a policy of this interface can act in `env`."""
        found = ObservationCodec(env.observation_space, node_mask=self.codec.node_mask).space
        # No space tells the widths of a HeteroData, so the codec checks those in each observation.
        checked_later = (NODES, EDGES) if has_kinds(self.codec.source) else ()
        for key, leaf in self.codec.space.items():
            fits = key in found.spaces and (row_shape(found[key]) == row_shape(leaf) or key in self.codec.free_keys)
            if not fits and key not in checked_later:
                raise UsageError(
                    f"The policy was trained with '{key}' of shape {row_shape(leaf)}, which this env does not "
                    f"give. Only the size of a graph may change; {fix}."
                )
        if (self.action == "graph" or self._flat_rows) and spaces.flatdim(env.action_space) != spaces.flatdim(
            self.env_action_space
        ):
            raise UsageError(
                f"The policy gives actions in {self.env_action_space}, not {env.action_space}. {fix.capitalize()}."
            )

    @property
    def recentred_keys(self) -> set[str]:
        """The keys from which the env pipeline subtracts an origin."""
        return {key for piece in self.env_pipeline.leaves() if isinstance(piece, Recentre) for key in piece.origin}

    @property
    def float64_keys(self) -> set[str]:
        """The keys that enter the env pipeline as float64. All other floats become float32 first."""
        return {key for key in self.recentred_keys if self.codec.space[key].dtype == np.float64}

    def _padded_action_space(self) -> spaces.Space:
        """Returns the env's action space as policies see it: counted from 0, and padded if it is per node."""
        space = self.env_action_space
        row = space.feature_space if isinstance(space, spaces.Sequence) else space
        if 0 in (row.shape or ()):
            raise UsageError(f"The action space {space} holds no values. Give it at least one.")
        if self.action == "graph":
            if not isinstance(space, LEAF_TYPES):
                fix = "Set policy.action=per_node." if isinstance(space, spaces.Sequence) else "Use Box or Discrete."
                raise UsageError(f"The action space {space} is not one action for the whole observation. {fix}")
            return _policy_space(space)
        if not has_graph(self.observation_space):
            raise UsageError(f"policy.action={self.action} needs a graph observation. Use policy.action=graph.")
        limit = self.observation_space[NODES].shape[0]  # type: ignore[index]
        if self.action == "node":
            if not isinstance(space, spaces.Discrete):
                raise UsageError(f"policy.action=node needs a Discrete action space, not {space}.")
            return NodeChoice(limit)
        if isinstance(row, spaces.Discrete) and not self._flat_rows:
            return NodeRows(0, int(row.n) - 1, (limit,), np.int64)
        if not isinstance(row, spaces.Box) or (self._flat_rows and row.low.size % limit):
            raise UsageError(f"policy.action=per_node needs a Box or Discrete action for each node, not {row}.")
        low, high = (
            bound.reshape(limit, -1) if self._flat_rows else np.tile(bound.ravel(), (limit, 1))
            for bound in (row.low.astype(np.float32), row.high.astype(np.float32))
        )
        if (low != low[0]).any() or (high != high[0]).any():
            raise UsageError(
                "policy.action=per_node needs the same action bounds for every node. "
                "Wrap the env in Gymnasium's RescaleAction."
            )
        return NodeRows(low, high)

    def observe(self, observations: Sequence[Any], call: Call) -> Arrays:
        """Encodes the env's observations as one packed batch, and runs the env pipeline on it."""
        call.observed = encoded = self.encode(observations)
        return self.transform(encoded, call)

    def encode(self, observations: Sequence[Any]) -> Arrays:
        """Encodes the env's observations as one packed batch."""
        encoded = [self.codec.encode(observation) for observation in observations]
        arrays = {}
        for key, leaf in self.codec.space.items():
            join: Any = np.concatenate if isinstance(leaf, Rows) else np.array
            arrays[key] = join([item[key] for item in encoded])
        return arrays

    def transform(self, arrays: Arrays, call: Call) -> Arrays:
        """Runs the env pipeline on a packed batch."""
        if not len(self.env_pipeline):
            return arrays
        given = {key: to_tensor(values) for key, values in arrays.items()}
        given |= {key: torch.from_numpy(arrays[key]) for key in self.float64_keys}
        with torch.no_grad():
            result = self.env_pipeline.forward(given, call)
        # A leaf that no piece replaced keeps its own dtype, which may be float64.
        return {key: arrays[key] if value is given.get(key) else value.numpy() for key, value in result.items()}

    def to_env(self, action: np.ndarray, call: Call | None = None, row: int = 0) -> Any:
        """One unpadded action in the env's own form, after the action pipeline. It answers this `row` of `observe`."""
        space: Any = self.env_action_space
        per_node = self.action == "per_node"
        if len(self.action_pipeline):
            rows = to_tensor(action if per_node else action[None])
            call = call or Call()
            call = Call(call.exploring, observed={key: values[row : row + 1] for key, values in call.observed.items()})
            with torch.no_grad():
                action = self.action_pipeline.forward({ACTION: rows}, call)[ACTION].numpy()
        if per_node and not self._flat_rows:
            leaf: Any = space.feature_space if isinstance(space, spaces.Sequence) else space
            action = env_action(leaf, action, leading=(len(action),))
            return tuple(action) if isinstance(space, spaces.Sequence) and not space.stack else action
        if isinstance(space, spaces.Discrete):
            return int(action.item()) + int(space.start)
        return env_action(space, action)

    def _arguments(self, describe_space: Callable[..., Any], describe_pipeline: Callable[..., Any]) -> dict[str, Any]:
        """The constructor's arguments that rebuild this interface, less the padding limits."""
        return {
            "observation_space": describe_space(self.env_observation_space),
            "action_space": describe_space(self.env_action_space),
            "action": self.action,
            "env_pipeline": describe_pipeline(self.env_pipeline),
            "action_pipeline": describe_pipeline(self.action_pipeline),
            "mask_actions": has_action_mask(self.codec.space),
            "for_cnn": self.for_cnn,
            "action_repeat": self.action_repeat,
        }

    def __getstate__(self) -> dict[str, Any]:
        return stamped(self._arguments(lambda space: space, lambda pipeline: pipeline) | self._limits)

    def __setstate__(self, state: dict[str, Any]) -> None:
        EnvInterface.__init__(self, **upgrade("interface", state))

    def to_json(self) -> dict[str, Any]:
        """Describes the interface as plain data. The padding limits are left out, since no weight depends on them."""
        return self._arguments(space_to_json, pipeline_spec)

    @classmethod
    def from_json(cls, data: dict[str, Any], trust_code: bool) -> Self:
        """Rebuilds an interface from `to_json`. A user's own pieces are imported only with `trust_code`."""
        built = {key: space_from_json(data[key]) for key in ("observation_space", "action_space")}
        for place in ("env", "action"):
            built[f"{place}_pipeline"] = build_pipeline(data[f"{place}_pipeline"], place, trust_code)
        return cls(**data | built)
