"""Traces a model's losses with the kernels in place of its networks, and replays them for as long as that is right."""

import math
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
from typing import Any

import torch
from sb3_contrib.tqc import policies as tqc
from stable_baselines3.common.policies import ContinuousCritic
from stable_baselines3.common.torch_layers import FlattenExtractor
from stable_baselines3.dqn.policies import QNetwork
from stable_baselines3.sac import policies as sac
from stable_baselines3.td3 import policies as td3
from torch import Tensor

from graphher_cli.algorithms.fast.kernels import can_execute
from graphher_cli.algorithms.fast.networks import can_record
from graphher_cli.algorithms.fast.passes import Parts, Room, Workspace, pick, sample
from graphher_cli.algorithms.fast.steps import is_dense
from graphher_cli.algorithms.fast.tracing import Traced, Tracer, Untraceable, unobserved
from graphher_cli.algorithms.fast.vetting import Reach, hook_tables, torch_is_observed
from graphher_cli.algorithms.minibatch import Loss, Minibatch
from graphher_cli.policies import gnn
from graphher_cli.spaces.graphs import row_shape

NETWORKS = ("actor", "actor_target", "critic", "critic_target", "value", "q_net", "q_net_target")
CRITICS = (ContinuousCritic, tqc.Critic, gnn.GraphCritic)
GAUSSIAN_ACTORS = (sac.Actor, tqc.Actor, gnn.GaussianGraphActor)
KEPT_TRACES = 4  # A loss may take turns between a few branches or batch sizes.


def _parts(module: Any) -> Parts | None:
    """What the kernels run of an actor or a critic. Types match exactly, since a subclass may compute anything."""
    kind = type(module)
    if type(getattr(module, "features_extractor", None)) not in (type(None), FlattenExtractor):
        return None
    if kind in CRITICS:
        return Parts(tuple(module.q_networks))
    if kind in (gnn.GraphActor, gnn.GaussianGraphActor):
        return Parts((module.network,))
    if kind in GAUSSIAN_ACTORS:
        return None if module.use_sde else Parts((module.latent_pi,), (module.mu, module.log_std))
    return Parts((module.mu if kind is td3.Actor else module.q_net,)) if kind in (td3.Actor, QNetwork) else None


class StandIn:
    """Takes the place of an actor, a critic or a Q-network in a trace. `run` gives the outputs of some `Parts`."""

    def __init__(self, module: Any, run: Callable[..., list[Tensor]]) -> None:
        self._kind, self._run, self.parameters = type(module), partial(unobserved, run), module.parameters
        self._parts: Any = _parts(module)

    def __call__(self, inputs: Any, actions: Any = None, deterministic: bool = False) -> Any:
        """The module's `forward`."""
        if self._kind in GAUSSIAN_ACTORS and not (actions or deterministic):  # That flag is its second argument.
            return self.action_log_prob(inputs)[0]
        outputs = self._run(self._parts, inputs, actions if self._kind in CRITICS else None)
        if self._kind in CRITICS:
            return torch.stack(outputs, dim=1) if self._kind is tqc.Critic else tuple(outputs)
        if self._kind is gnn.GaussianGraphActor:
            return outputs[0][:, : self._parts.networks[0].output.out_features // 2].tanh()
        return outputs[0] if self._kind in (td3.Actor, QNetwork) else outputs[0].tanh()

    def q1_forward(self, inputs: Any, actions: Tensor) -> Tensor:
        """The first critic's values."""
        return self._run(Parts(self._parts.networks[:1]), inputs, actions)[0]

    def action_log_prob(self, inputs: Any) -> tuple[Tensor, Tensor]:
        """A Gaussian actor's sampled actions, and their log-probabilities."""
        actions, log_prob = self._run(self._parts, inputs, None, True)
        if getattr(self._parts.networks[0], "per_node", False):  # A graph's log-probability is the mean of its nodes'.
            _, graph_of_node, n_nodes = inputs.structure
            log_prob = torch.zeros(len(n_nodes)).index_add(0, graph_of_node, log_prob) / n_nodes.clamp(min=1)
        return actions, log_prob


class Replayer:
    """Replays the `_losses` of a model whose networks stay as they are now. `refusal` says why it last did not."""

    def __init__(self, model: Any) -> None:
        self._model, self.refusal = model, ""
        self._networks = {name: vars(model)[name] for name in NETWORKS if name in vars(model)}
        average = [model.policy.actor_average] if hasattr(model.policy, "actor_average") else []
        self._modules = [module for network in (*self._networks.values(), *average) for module in network.modules()]
        self._parameters = [p for module in self._modules for p in module.parameters(recurse=False)]
        self._hooks, self._reach = hook_tables(self._modules), Reach(model, "_losses", NETWORKS)
        self._are_plain, self._state = self._networks_are_plain(), self._current_state()
        self._stand_ins = {name: StandIn(network, self._add_pass) for name, network in self._networks.items()}
        self._traces: deque[tuple[Any, Tracer]] = deque(maxlen=KEPT_TRACES)  # Each is with its batch's sizes.
        self._sizes: Any = None
        self.kept: dict[Any, Any] = {}  # what a model wants to use again for as long as its networks are unchanged
        self._rooms: list[Room] = []
        self._shared = Workspace(math.prod(row_shape(model.action_space)), model.actions_per_node)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of a model gets None in this object's place, since the passes point into the original's memory."""
        return type(None), ()

    def _networks_are_plain(self) -> bool:
        parts = list(map(_parts, self._networks.values()))
        return (
            all(own is not None and all(can_record(network, own.heads) for network in own.networks) for own in parts)
            and all(parameter.requires_grad and is_dense(parameter) for parameter in self._parameters)
            and len(set(self._parameters)) == len(self._parameters)  # No weight is tied to another.
            and not any(hasattr(type(module), name) for module in self._modules for name in vars(module))
            and can_execute()
        )

    def _current_state(self) -> list[Any]:
        tables = (table for module in self._modules for table in (module._modules, module._parameters))
        return [
            torch.get_num_threads(),
            *map(vars(self._model).get, NETWORKS),
            *((type(module), len(vars(module))) for module in self._modules),
            *map(id, chain.from_iterable(map(dict.values, tables))),
            *((parameter.data_ptr(), parameter.requires_grad) for parameter in self._parameters),
        ]

    def is_current(self, model: Any) -> bool:
        """Whether the networks, the place of their weights and the thread count are what it was made for."""
        return model is self._model and self._state == self._current_state()

    @property
    def usable(self) -> bool:
        """Whether the kernels can run the networks, and no hook or mode is waiting for torch's own operations."""
        return self._are_plain and not (any(self._hooks) or torch_is_observed(self._parameters))

    def losses(self, batch: Minibatch) -> Iterator[Loss]:
        """What the model's `_losses` yields. It is traced again whenever anything that it reads has changed."""
        sizes = batch.rewards.shape, None if batch.to_clone is None else batch.to_clone.shape
        if self._reach.has_changed() or sizes != self._sizes:
            self.refusal, self._sizes = self._reach.impurity or self._trace(batch, sizes), sizes
        return self._model._losses(batch) if self.refusal else self._tracer.program.replay(batch)

    def _trace(self, batch: Minibatch, sizes: Any) -> str:
        """Brings an earlier trace up to date, or makes a new one, and returns its refusal."""
        vars(self._model).update(self._stand_ins)
        try:
            for own, tracer in self._traces:
                if own == sizes and tracer.retrace(self._model._losses):
                    self._tracer: Tracer = tracer
                    return tracer.refusal
            self._tracer, self._loads = Tracer(batch, self._shared.per_node, self._shared.gradients), 0
            self._tracer.trace(self._model._losses)
            self._traces.appendleft((sizes, self._tracer))
            return self._tracer.refusal
        finally:
            vars(self._model).update(self._networks)

    def _add_pass(self, parts: Parts, inputs: Any, actions: Any = None, sampled: bool = False) -> list[Tensor]:
        """Adds the steps of a network's call to a trace, and returns tensors that stand for its outputs."""
        tracer = self._tracer
        given = list(map(tracer.traced, [inputs] if isinstance(inputs, Tensor) else [*inputs[:3], *inputs.structure]))
        acted = [] if actions is None else [tracer.traced(actions)]
        if any(own.needs for own in given) or any(own.tensor.dtype != torch.float32 for own in given[:3] + acted):
            raise Untraceable("The kernels take float32 observations that need no gradient.")
        slots = tuple(own.slot for own in given)
        if slots not in tracer.known:
            if self._loads == len(self._rooms):
                self._rooms.append(Room(self._shared))
            tracer.known[slots], self._loads = self._rooms[self._loads], self._loads + 1
            tracer.add(tracer.known[slots].load, slots)
        room, tracking = tracer.known[slots], torch.is_grad_enabled()
        weights = frozenset(id(p) for part in chain(*parts) for p in part.parameters() if tracking)
        needs = weights.union(*(own.needs for own in acted if tracking))
        rule = partial(room.run, (parts, bool(acted), tracking))
        whole = tracer.add(rule, [tracer.sink(weights), acted[0].slot if acted else tracer.constant(None)], needs)
        whole = tracer.add(sample, [whole], needs) if sampled else whole
        ragged = getattr(parts.networks[0], "per_node", False) or given[min(2, len(given) - 1)].ragged
        outputs = []
        for number, values in enumerate(tracer.program.values[whole]):
            output = torch.tensor(values).contiguous().requires_grad_(tracking)
            slot = tracer.add(partial(pick, number), [whole], needs)
            outputs.append(tracer.name(output, Traced(output, slot, needs, ragged)))
        return outputs
