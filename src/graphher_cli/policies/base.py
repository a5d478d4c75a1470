"""What all our policies share: the input pipeline, the choice of network, and acting on packed batches."""

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.preprocessing import is_image_space, preprocess_obs
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.type_aliases import Schedule

from graphher_cli.errors import UsageError, brief, suggest
from graphher_cli.importing import constructor_arguments
from graphher_cli.pipelines import Call, Pipeline, build_pipeline
from graphher_cli.pipelines.piece import Tensors
from graphher_cli.pipelines.spec import Spec
from graphher_cli.policies.gnn import GraphBuilder
from graphher_cli.policies.image_encoder import ImageEncoder
from graphher_cli.policies.options import GraphArchitecture, Network
from graphher_cli.policies.readers import READERS
from graphher_cli.runs.migrations import stamped, upgrade
from graphher_cli.spaces.features import as_dict_space
from graphher_cli.spaces.graphs import (
    Batch,
    NodeChoice,
    NodeRows,
    pack,
    pad_rows,
    require_mask_kept,
    row_shape,
    to_tensor,
)
from graphher_cli.spaces.keys import COUNTS, NODES, OBSERVATION

# SB3's arguments that shape an MLP or a CNN, and so mean nothing to a graph network.
MLP_ARGUMENTS = ("net_arch", "activation_fn", "features_extractor_class", "features_extractor_kwargs")


class Adam(torch.optim.Adam):
    """Torch's Adam imports the whole of `torch.compile` when it is built or saved, which takes over a second."""

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Takes a first group of plain parameters as it is, and leaves any other to torch."""
        given = param_group["params"]
        if self.param_groups or type(given) is not list or any(type(p) is not torch.nn.Parameter for p in given):
            super().add_param_group(param_group)
        else:
            self.param_groups.append(self.defaults | param_group)

    def state_dict(self) -> dict[str, Any]:
        """The state in torch's documented format, with the parameters numbered in order."""
        numbers = {p: n for n, p in enumerate(p for group in self.param_groups for p in group["params"])}
        groups = [group | {"params": [numbers[p] for p in group["params"]]} for group in self.param_groups]
        return {"state": {numbers[p]: state for p, state in self.state.items()}, "param_groups": groups}

    def register_state_dict_pre_hook(self, *args: Any, **kwargs: Any) -> Any:
        """Hooks need torch's own `state_dict`."""
        self.state_dict = super().state_dict  # type: ignore[method-assign]
        return super().register_state_dict_pre_hook(*args, **kwargs)

    def register_state_dict_post_hook(self, *args: Any, **kwargs: Any) -> Any:
        """Hooks need torch's own `state_dict`."""
        self.state_dict = super().state_dict  # type: ignore[method-assign]
        return super().register_state_dict_post_hook(*args, **kwargs)


class PipelinePolicy(BasePolicy):
    """Mixed in before an SB3 policy, whose networks are then built on the input pipeline's output.

    The pipeline runs once for all of those networks, before their features extractors.

    :param pipeline: the input pipeline, or its description.
    :param network: with "gnn", the fields of `GraphArchitecture` are further keyword arguments.
    :param normalize_images: a CNN's extractor gets byte pictures scaled to [0, 1]. SB3's own extractors need this to be
        false for pictures that are not bytes.
    """

    action_low: torch.Tensor
    action_high: torch.Tensor
    graphs: GraphBuilder | None  # None unless the network is "gnn"
    turnable_actions: ClassVar[bool] = False  # whether pieces may rotate its actions into another frame of reference
    adam_defaults: ClassVar[dict[str, Any]] = {}  # what SB3 gives Adam if `optimizer_kwargs` is unset

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        lr_schedule: Schedule,
        pipeline: Spec | Pipeline | None = None,
        network: Network = "mlp",
        **kwargs: Any,
    ) -> None:
        if network not in READERS:
            raise UsageError(f"Unknown network '{network}'. {suggest(network, READERS)}")
        self.network, self._leaves = network, as_dict_space(observation_space)
        input_pipeline = build_pipeline(pipeline, "input")
        if self.reads_images:
            input_pipeline.prepare_for_cnn()
            kwargs.setdefault("features_extractor_class", ImageEncoder)
        elif kwargs.get("normalize_images") and any(map(is_image_space, self._leaves.values())):
            raise UsageError(
                "normalize_images needs CnnPolicy, since this policy flattens images as they are. Use that, or scale "
                "them with the normalise piece: policy_kwargs={'pipeline': {'normalise': {}}}."
            )
        self.input_space = input_pipeline.output_space(self._leaves)
        require_mask_kept(observation_space, self.input_space, "input")
        self.reader = READERS[network](self.input_space)
        self.graphs = self._graph_builder(action_space, kwargs) if network == "gnn" else None
        if kwargs.get("optimizer_class", Adam) in (Adam, torch.optim.Adam):
            kwargs["optimizer_class"] = Adam
            given = kwargs.get("optimizer_kwargs") or self.adam_defaults
            kwargs["optimizer_kwargs"] = {"fused": not given.get("foreach"), **given}  # Adam takes one of the two.
        super().__init__(self.reader.space, action_space, lr_schedule, **kwargs)
        self.pipeline = input_pipeline
        self.observation_space = observation_space
        if isinstance(action_space, spaces.Box):
            for name, bound in (("action_low", action_space.low), ("action_high", action_space.high)):
                row = bound[0] if self.per_node else bound
                self.register_buffer(name, torch.tensor(row, dtype=torch.float32), persistent=False)
        for piece in input_pipeline.leaves():
            if piece.turns_actions and (self.per_node or not self.turnable_actions):
                raise UsageError(
                    f"Piece '{piece.name}' turns actions, which needs algo=ddpg, td3, sac or tqc and one "
                    "action for the whole observation. Change those, or remove the piece."
                )

    def _graph_builder(self, action_space: spaces.Space, kwargs: dict[str, Any]) -> GraphBuilder:
        """Takes the architecture's fields out of `kwargs`, and refuses the arguments that graph networks ignore."""
        if kwargs.get("use_sde"):
            raise UsageError("gSDE works with policy=mlp only. Set algo.use_sde=false.")
        if kwargs.get("share_features_extractor"):
            raise UsageError("share_features_extractor is not supported: actor and critics each have a graph network.")
        for name in MLP_ARGUMENTS:
            if kwargs.get(name) not in (None, {}):
                raise UsageError(f"{name} has no effect on GnnPolicy. Shape its networks with layer, depth and width.")
        if kwargs.get("context") is None:  # Choosing a node means comparing it with distant ones.
            kwargs["context"] = isinstance(action_space, NodeChoice)
        names = [field.name for field in dataclasses.fields(GraphArchitecture)]
        architecture = GraphArchitecture(**{name: kwargs.pop(name) for name in names if name in kwargs})
        return GraphBuilder(self.reader, architecture, action_space)

    @classmethod
    def accepted_arguments(cls, network: Network) -> dict[str, tuple[Any, bool]]:
        """The `constructor_arguments` that apply with this network. Their annotations hold their bounds."""
        arguments = constructor_arguments(cls)
        del arguments["network"]
        if network != "gnn":
            return arguments
        kept = {name: argument for name, argument in arguments.items() if name not in MLP_ARGUMENTS}
        return kept | constructor_arguments(GraphArchitecture)

    @property
    def reads_images(self) -> bool:
        """Whether pictures reach the networks as pictures."""
        return self.network == "cnn"

    @property
    def masked(self) -> bool:
        """Whether the observation holds the mask of an action that is not the choice of a node."""
        return bool(self.reader.masks_actions)

    @property
    def per_node(self) -> bool:
        """Whether there is an action for each node."""
        return isinstance(self.action_space, NodeRows)

    @property
    def continuous(self) -> bool:
        """Whether actions are real numbers, and not choices."""
        space = self.action_space
        return isinstance(space, spaces.Box) and (not self.per_node or space.dtype.kind == "f")

    def make_features_extractor(self) -> BaseFeaturesExtractor:
        """SB3's, tried once on a batch of zeros."""
        space = self.reader.space
        try:
            extractor = self.features_extractor_class(space, **self.features_extractor_kwargs).eval()
            with torch.no_grad():
                extractor(_zeros(space))
        except Exception as error:
            name = self.features_extractor_class.__name__
            raise UsageError(
                f"features_extractor_class={name} failed ({brief(error)}). {self.reader.advice}"
            ) from error
        return extractor.train()

    def preprocessed(self, inputs: Any) -> Any:
        """What a features extractor is given: floats, with a CNN's pixels in [0, 1] if `normalize_images` is on."""
        return preprocess_obs(inputs, self.reader.space, self.normalize_images) if self.reads_images else inputs

    def encode(self, inputs: Any) -> Any:
        """What the off-policy losses take for `inputs`. A policy with a shared encoder applies that here."""
        return inputs

    def network_action(self, inputs: Any, deterministic: bool) -> torch.Tensor:
        """The networks' action, in [-1, 1] if the policy squashes its output."""
        return super()._predict(inputs, deterministic)  # type: ignore[safe-super]

    def to_batch(self, observation: Any) -> Batch:
        """Packs a batch of padded observations, given as arrays or tensors. A packed batch is returned as it is."""
        if isinstance(observation, Batch):
            return observation
        padded = observation if isinstance(observation, Mapping) else {OBSERVATION: observation}
        return pack(self._leaves, padded, self.device)

    def inputs(self, observation: Any, call: Call) -> Any:
        """What the networks take for a batch of observations: the pipeline's output, as the reader gives it."""
        return self.reader.read(self.pipeline.forward(self.to_batch(observation), call))

    def minibatch_inputs(self, batch: Tensors, size: int) -> list[Any]:
        """Cuts the pipeline's output into minibatches of `size` observations, in the form that the networks take."""
        return self.reader.read_parts(batch, size)

    def scaled_action(self, batch: Batch, deterministic: bool, exploring: bool) -> torch.Tensor:
        """The networks' action for a packed batch, turned back into the env's frame of reference but not rescaled."""
        call = Call(exploring)
        return self.pipeline.action_from_network(self.network_action(self.inputs(batch, call), deterministic), call)

    def act(self, batch: Batch, deterministic: bool = True) -> torch.Tensor:
        """Actions within the action space: a row per observation, or per real node."""
        action = self.scaled_action(batch, deterministic, exploring=not deterministic)
        return self.into_bounds(action) if self.continuous else action

    def into_bounds(self, action: torch.Tensor) -> torch.Tensor:
        """Rescales a squashed action to the action space, or clips one that is not squashed."""
        action = action.reshape(-1, *row_shape(self.action_space))
        if self.squash_output:
            return self.action_low + (action + 1) * ((self.action_high - self.action_low) / 2)
        return torch.clamp(action, self.action_low, self.action_high)

    def padded_like(self, observation: Any, action: torch.Tensor) -> torch.Tensor:
        """Pads an action per node as a batch of observations is padded. Any other action is returned as it is."""
        if not self.per_node or isinstance(observation, Batch):
            return action
        counts = torch.as_tensor(observation[COUNTS], device=action.device)[:, 0]
        return pad_rows(action, counts, observation[NODES].shape[1])

    def _predict(self, observation: Any, deterministic: bool = False) -> torch.Tensor:
        return self.scaled_action(self.to_batch(observation), deterministic, exploring=not deterministic)

    def obs_to_tensor(self, observation: Any) -> tuple[Any, bool]:
        """As SB3's, for graphs padded to any size: a batch of tensors, and whether `observation` was a batch."""
        arrays = observation if isinstance(observation, Mapping) else {OBSERVATION: observation}
        key, leaf = next(iter(self._leaves.items()))
        many = np.ndim(arrays[key]) > len(leaf.shape or ())
        batch = {key: to_tensor(np.array(value if many else [value]), self.device) for key, value in arrays.items()}
        return batch if arrays is observation else batch[OBSERVATION], many

    def predict(
        self, observation: Any, state: Any = None, episode_start: Any = None, deterministic: bool = False
    ) -> tuple[np.ndarray, Any]:
        """SB3's `predict`. An action per node is padded as the observation is."""
        padded, many = self.obs_to_tensor(observation)
        self.set_training_mode(False)
        with torch.no_grad():
            action = self.padded_like(padded, self.act(self.to_batch(padded), deterministic))
        return action.cpu().numpy()[slice(None) if many else 0], state

    def __getstate__(self) -> dict[str, Any]:
        return stamped(super().__getstate__())

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(upgrade("policy", state))

    def save(self, path: str) -> None:
        """Refuses, because SB3's file of a policy alone has no place for the pipeline."""
        raise UsageError("This policy is saved with its algorithm. Use model.save(path).")


def _zeros(space: Any) -> Any:
    if isinstance(space, spaces.Dict):
        return {key: _zeros(leaf) for key, leaf in space.items()}
    return torch.zeros(2, *space.shape)
