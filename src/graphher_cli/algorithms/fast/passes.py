"""A pass of the kernels through an actor or an ensemble of critics, as one rule in a `Program`."""

import math
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from stable_baselines3.sac.policies import LOG_STD_MAX, LOG_STD_MIN
from torch import nn

from graphher_cli.algorithms.fast.derivatives import normal
from graphher_cli.algorithms.fast.networks import FlatInputs, GraphInputs, record
from graphher_cli.algorithms.fast.program import Gradients
from graphher_cli.algorithms.fast.steps import joined, matrices, run
from graphher_cli.algorithms.fast.tape import ACTIONS, WEIGHTS, Blocks, Memory, Tape

# NumPy takes arrays more quickly than Python's numbers. The last three are as in SB3's squashed Gaussian.
HALF, ONE, SQUASH_EPSILON, LOWEST_LOG_STD, HIGHEST_LOG_STD = (
    np.array(number, np.float32) for number in (0.5, 1, 1e-6, LOG_STD_MIN, LOG_STD_MAX)
)
Sent = list[tuple[int, np.ndarray]]  # Gradients, each with the number of its output. Adding two such lists joins them.


class Parts(NamedTuple):
    """Networks that take the same input, and perhaps layers that each take their output."""

    networks: tuple[Any, ...]
    heads: tuple[nn.Linear, ...] = ()


class Workspace:
    """What all of a model's passes share."""

    def __init__(self, action_width: int, per_node: bool) -> None:
        self.action_width, self.per_node = action_width, per_node
        self.gradients = Gradients()
        self.activations: Blocks = {}
        self.of_activations: Blocks = {}
        self.user: Any = None  # the call whose values are in `activations`


class Room:
    """The place of one batch of observations in a program, and the passes that read it there."""

    def __init__(self, shared: Workspace) -> None:
        self._shared = shared
        self._inputs: Any = None
        self._passes: dict[Any, Pass] = {}

    def load(self, *arrays: np.ndarray) -> tuple[None]:
        """The rule that copies a batch in. If it does not fit, the passes are made anew."""
        if self._inputs is None or not self._inputs.fits(*arrays):
            shared, kind = self._shared, FlatInputs if len(arrays) == 1 else GraphInputs
            if self._passes:  # Matrices of the old size would pile up.
                shared.activations, shared.of_activations = {}, {}
            self._inputs, self._passes = kind(shared.action_width, shared.per_node, *arrays), {}
        self._inputs.load(*arrays)
        return (None,)

    def run(self, key: tuple[Parts, bool, bool], found: Gradients, actions: Any) -> tuple[Any, ...]:
        """The rule of the pass that these arguments of `Pass` describe."""
        if (own := self._passes.get(key)) is None:
            own = self._passes[key] = Pass(*key, self._inputs, self._shared)
        return own.rule(found, actions)


class Pass:
    """The steps that run some networks on `inputs`, and with `tracking` those that run them backward."""

    def __init__(self, parts: Parts, takes_actions: bool, tracking: bool, inputs: Any, shared: Workspace) -> None:
        self._inputs, self._per_node = inputs, getattr(parts.networks[0], "per_node", False)
        self._actions = inputs.actions.data.numpy()
        # An actor's activations have to outlast the critics' passes, so it has its own.
        self._home = Workspace(0, False) if tracking and not takes_actions else shared
        parameters = [parameter for part in chain(*parts) for parameter in part.parameters() if tracking]
        gradients = {parameter: torch.from_numpy(shared.gradients.place(parameter)) for parameter in parameters}
        self._ids, memory = set(map(id, parameters)), Memory(self._home.activations)
        self._forward: list[Any] = []
        self._seeds: list[np.ndarray] = []
        self._to_weights: list[Any] = []
        self._to_actions: list[Any] = []
        for network in parts.networks:
            tape = Tape(gradients, memory if tracking else Memory(shared.activations))
            output = record(tape, network, inputs, takes_actions)
            outputs = [tape.linear(head, output) for head in parts.heads] or [output]
            self._forward.append((joined(tape.forward_steps), [value.data.numpy() for value in outputs]))
            if tracking:
                seeds = {value: matrices(1, *value.data.shape)[0] for value in outputs}
                self._seeds += [seed.numpy() for seed in seeds.values()]
                self._to_weights += joined(tape.backward(WEIGHTS, seeds, Memory(shared.of_activations)).steps)
            if tracking and takes_actions:
                back = tape.backward(ACTIONS, seeds, Memory(shared.of_activations))
                self._to_actions.append((joined(back.steps), back.gradients[inputs.actions].numpy()))

    def rule(self, found: Gradients, actions: Any) -> tuple[Any, ...]:
        """The list of outputs, a derivative that writes the weights' gradients to `found`, and that in the actions."""
        outputs = self._outputs(actions)
        if not self._seeds:
            return (outputs,)

        def start(sent: Sent) -> None:
            if self._home.user is not outputs:  # Another pass has overwritten the activations since.
                self._outputs(actions)
            self._home.user = None  # So will this one.
            for seed in self._seeds:
                seed.fill(0)  # The spare columns stay so, and add nothing to any gradient.
            for number, rows in sent:
                self._seeds[number][:, : len(rows)] = rows.T

        def to_weights(sent: Sent) -> int:
            start(sent)
            earlier = {own: found[own].copy() for own in found.written & self._ids}
            run(self._to_weights)
            found.written |= self._ids
            for own, gradient in earlier.items():
                found[own] += gradient
            return 0

        def to_actions(sent: Sent) -> np.ndarray:
            start(sent)
            total: Any = None
            for steps, of_actions in self._to_actions:
                run(steps)
                own = of_actions[:, : len(actions)].copy()
                total = own if total is None else total + own
            return total.T

        return outputs, to_weights, to_actions

    def _outputs(self, actions: np.ndarray | None) -> list[np.ndarray]:
        """Each is (rows, width), and like the kernels' matrices is laid out column by column."""
        if actions is not None:
            self._actions[:, : len(actions)] = actions.T
        count, found = self._inputs.count(self._per_node), []
        for steps, outputs in self._forward:
            run(steps)
            for output in outputs:
                found.append(output[:, :count].copy().T)
        self._home.user = found
        return found


def pick(number: int, outputs: list[np.ndarray]) -> tuple[Any, ...]:
    """The rule that takes one of a list of outputs."""
    return outputs[number], lambda grad: [(number, grad)]


def sample(outputs: list[np.ndarray]) -> tuple[Any, ...]:
    """The rule that ends a Gaussian actor: the tanh of a sample, and its log-probability."""
    mean, raw_log_std = outputs if len(outputs) == 2 else np.hsplit(outputs[0], 2)
    log_std = np.minimum(np.maximum(raw_log_std, LOWEST_LOG_STD), HIGHEST_LOG_STD)
    noise = normal(mean.shape)
    offset = noise * np.exp(log_std)
    actions = np.tanh(mean + offset)
    slope = ONE - actions * actions
    padded_slope = slope + SQUASH_EPSILON
    # -log π is the sum over the action's values of log(tanh's slope) + log σ + noise² / 2 + log(2π) / 2.
    terms = np.log(padded_slope) + log_std + HALF * noise * noise
    log_prob = -0.5 * math.log(2 * math.pi) * mean.shape[1] - np.add.reduce(terms, 1)

    def to_outputs(sent: Sent) -> Sent:
        grads = dict(sent)
        of_row = np.zeros(actions.shape, np.float32, "F")
        if 1 in grads:
            of_row[...] = grads[1][:, None]
        of_mean = (grads.get(0, 0) + (of_row + of_row) * actions / padded_slope) * slope
        of_log_std = of_mean * offset - of_row
        if np.count_nonzero(clamped := raw_log_std != log_std):
            of_log_std[clamped] = 0
        return [(0, of_mean), (1, of_log_std)] if len(outputs) == 2 else [(0, np.hstack([of_mean, of_log_std]))]

    return [actions, log_prob], to_outputs
