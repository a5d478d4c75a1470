"""Tests a run's symmetries on its stored steps.

A linear model predicts each step's motion, reward and ending from what the networks see. If a symmetry holds, what
that model leaves unexplained does not depend on where the step was taken, or in which direction. So a second model
predicts it from places, directions and the env's own action, once under the symmetry and once without. The symmetry
stands if held-out episodes are predicted about as well under it.
"""

import functools
from collections.abc import Callable, Iterator
from itertools import takewhile
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from graphher_cli.algorithms.sampling import learner_names
from graphher_cli.pipelines import Call, Piece, Pipeline
from graphher_cli.pipelines.geometry import Frame, Withheld
from graphher_cli.pipelines.goals import RelativeGoal
from graphher_cli.pipelines.learner import Mirror, Symmetry
from graphher_cli.pipelines.piece import Tensors
from graphher_cli.spaces.features import Scaled, as_dict_space, features, width
from graphher_cli.spaces.graphs import Rows, is_feature, row_shape, to_tensor
from graphher_cli.spaces.keys import (
    ACTION,
    COUNTS,
    DESIRED_GOAL,
    ENDS_OTHERWISE,
    EXTRA_REWARD,
    GOAL_KEYS,
    NEXT,
    OBSERVATION,
    REWARD,
    STEP_ACTION,
    STEP_ENDING,
    STEP_REWARD,
)
from graphher_cli.spaces.poses import Pose
from graphher_cli.training.symmetry_models import held_out_predictions, linear_residuals, nearest_predictions, sure_gain

FEWEST_EPISODES = 10
RULES = 5  # of the second model, for each output
DRAWS = 40_000  # stored steps, among which the test looks for rare rewards and endings
MOTION_STEPS, USUAL_STEPS, UNUSUAL_STEPS = 2500, 800, 400
MOST_FEATURES = 256  # A wider leaf is a picture or a scan, which the models do not get.
MOTION, OUTCOMES, SHAPE = "motion", "reward or ending", "object"
AT_REST = 0.1  # of the object's mean move in a step


class Steps(NamedTuple):
    """Stored steps, as they were or under a symmetry."""

    before: Tensors
    action: Tensor
    after: Tensors


class Examples(NamedTuple):
    """Steps as the two models take them. Each tensor has a row for every step."""

    seen: Tensor  # the networks' inputs and their action
    withheld: list[Tensor]
    places: Tensor  # the env's own action, and the networks' inputs if those hold the positions
    turned_places: Tensor  # the same, with the action in the networks' frame
    targets: Tensor
    angle: Tensor | None  # by which `targets` are turned, if they are vectors in the networks' frame

    def in_world(self, values: Tensor) -> Tensor:
        """Turns values that are laid out as `targets` back into the env's frame."""
        return values if self.angle is None else _turned(values, self.angle)

    def world_inputs(self, revealed: int | None = None) -> Tensor:
        """The second model's inputs, with the first `revealed` groups of withheld values. By default it has all."""
        return torch.cat([self.places, *self.withheld[:revealed]], dim=1)


class SymmetryTest:
    """One test of a model's symmetries. `transforms` includes those that have left its learner pipeline."""

    def __init__(self, model: Any, withheld: list[Withheld], transforms: list[Symmetry]) -> None:
        self._store, self._device = model.replay_buffer.store, model.device
        self._space, self._action_space = as_dict_space(model.observation_space), model.action_space
        self._pipeline: Pipeline = model.policy.pipeline
        self._frame = next((piece for piece in self._pipeline.leaves() if isinstance(piece, Frame)), None)
        self._withheld = withheld
        self._transforms = [piece for piece in transforms if piece in model.learner_pipeline.leaves()]
        self._moved = _moved_columns(transforms, withheld, self._space)
        widths = [width(self._space[key]) for key in GOAL_KEYS if key in self._space.spaces]
        self._has_goals = len(widths) == 2 and widths[0] == widths[1]
        self.withheld_values: list[Tensor] = []  # samples of each piece's

    def failures(self, margin: float, rng: np.random.Generator) -> Iterator[tuple[Piece, str]]:
        """The symmetries that lose over a share `margin` of some variance, each with what contradicts it."""
        if not len(self._store):
            return
        draw = self._store.draw(min(DRAWS, 5 * len(self._store)), rng)
        draw = draw.where(rng.permutation(np.unique(draw.rows, return_index=True)[1]))
        outcomes = self._outcomes(draw.rows)
        # Falls and penalties may be rare, so the most unusual steps are always among those for outcomes.
        oddity = (np.abs(outcomes - np.median(outcomes, axis=0)) / (outcomes.std(0) + 1e-12)).max(1)
        order = np.arange(len(outcomes))
        rare = np.union1d(order[:USUAL_STEPS], np.argsort(-oddity, kind="stable")[:UNUSUAL_STEPS])
        for kind, chosen in ((OUTCOMES, rare), (MOTION, order[:MOTION_STEPS])):
            episodes = torch.from_numpy(np.unique(draw.first[chosen], return_inverse=True)[1])
            if episodes.max() + 1 < FEWEST_EPISODES:
                return
            versions = [self._steps(draw.rows[chosen], piece) for piece in (None, *self._transforms)]
            given = torch.from_numpy(outcomes[chosen]) if kind == OUTCOMES else None
            examples = [self._examples(steps, given) for steps in versions]
            self.withheld_values = examples[0].withheld
            yield from ((piece, kind) for piece in self._failing(examples, episodes, kind, margin))
        yield from ((piece, SHAPE) for piece in self._against_shape(versions[0], episodes, margin))

    def _against_shape(self, steps: Steps, episodes: Tensor, margin: float) -> Iterator[Piece]:
        """The mirrors that the object's outline contradicts, if the networks see the plane in the object's frame.

        The outline is where the effector is while the object moves. The frame's first vector is the one between them.
        """
        if (frame := self._frame) is None or len(frame.heading) > 1 or not frame.vectors.get(OBSERVATION):
            return
        way = (steps.after[frame.key] - steps.before[frame.key]).norm(dim=1, keepdim=True).cpu()
        moved = (way > AT_REST * way.mean()).float()

        def offsets(state: Tensors) -> Tensor:
            return _turned(state[OBSERVATION][:, frame.vectors[OBSERVATION][0]], -state[frame.key][:, frame.heading])

        def errors(state: Tensors) -> Tensor:
            return moved - nearest_predictions(offsets(state).cpu(), moved, offsets(steps.after).cpu(), episodes)

        for piece in self._transforms:
            if isinstance(piece, Mirror):
                mirrored = {key: piece.reflect(key, steps.after[key]) for key in (OBSERVATION, frame.key)}
                if sure_gain(errors(mirrored), errors(steps.after), episodes) > margin * moved.var():
                    yield piece

    def _failing(self, examples: list[Examples], episodes: Tensor, kind: str, margin: float) -> Iterator[Piece]:
        """Compares the fits. `examples` are the real ones, and then those of each transform."""
        real, targets = examples[0], torch.cat([one.targets for one in examples])
        if kind == MOTION:  # A few leaps, such as a fall from the table, would outweigh all other steps.
            targets = targets.clamp(*targets.quantile(torch.tensor([0.01, 0.99]), dim=0))
        parts = zip(examples, targets.split(len(episodes)), strict=True)
        variance = torch.cat([one.in_world(part) for one, part in parts]).var(0)
        varies = variance > 1e-16 * variance.max()  # A simulator's rounding has patterns too, which mean nothing.
        if not varies.any():
            return
        seen = torch.cat([one.seen for one in examples])
        turned = linear_residuals(seen, targets).split(len(episodes))
        residuals = [one.in_world(residual) for one, residual in zip(examples, turned, strict=True)]

        @functools.cache
        def errors(version: int, revealed: int) -> Tensor:
            inputs, queries = examples[version].world_inputs(revealed), real.world_inputs(revealed)
            rules = 2 * RULES if version else RULES  # Mirrored steps show each feature of the task twice.
            return residuals[0] - held_out_predictions(inputs, residuals[version], queries, episodes, rules)

        def errors_in_frame() -> Tensor:
            predicted = held_out_predictions(real.turned_places, turned[0], real.turned_places, episodes, RULES)
            return residuals[0] - real.in_world(predicted)

        def is_worse(these: Tensor, others: Tensor) -> Tensor:
            return (sure_gain(these, others, episodes) > margin * variance) & varies

        # For each symmetry: the errors under it, and how many groups of withheld values the model without it gets.
        comparisons: list[tuple[Piece, Callable[[], Tensor], int]] = [
            (piece, errors_in_frame if piece.angles else functools.partial(errors, 0, number), number + 1)
            for number, piece in enumerate(self._withheld)
            if not piece.dropped
        ]
        count = len(self._withheld)
        for version, transform in enumerate(self._transforms, 1):
            comparisons.append((transform, functools.partial(errors, version, count), count))
        for piece, errors_under_it, revealed in comparisons:
            # Mostly the second model finds nothing to predict, and no fit under the symmetry is needed.
            found = is_worse(residuals[0], errors(0, revealed))
            if found.any() and is_worse(errors_under_it(), errors(0, revealed))[found].any():
                yield piece

    def _outcomes(self, rows: np.ndarray) -> np.ndarray:
        """(steps, 2 or 3): whether the step ended its episode away from the goal, and its reward."""
        steps = self._store.read(rows)
        rewards = [steps[key] for key in (STEP_REWARD, EXTRA_REWARD) if key in self._store.table.space.spaces]
        return np.column_stack([steps[STEP_ENDING] == ENDS_OTHERWISE, *rewards]).astype(np.float32)

    def _steps(self, rows: np.ndarray, transform: Symmetry | None) -> Steps:
        """The steps from these rows, after a learner piece has transformed them as it would for an update."""
        before, after, names = self._store.read(rows), self._store.read(rows + 1), learner_names(self._space.spaces)
        arrays = {ACTION: before[STEP_ACTION], REWARD: before[STEP_REWARD][:, None]}
        for key, name in names.items():
            arrays |= {name: before[key], NEXT + name: after[key]}
        batch = {name: to_tensor(values, self._device) for name, values in arrays.items()}
        batch = {name: values.float() if values.is_floating_point() else values for name, values in batch.items()}
        batch = batch if transform is None else transform.forward(batch, Call())
        first, second = ({key: batch[prefix + name] for key, name in names.items()} for prefix in ("", NEXT))
        return Steps(first, batch[ACTION], second)

    def _examples(self, steps: Steps, outcomes: Tensor | None) -> Examples:
        """Examples of motion, which follows from where a step starts, or of `outcomes`, which follow from its end."""
        state, call = steps.before if outcomes is None else steps.after, Call()
        inputs = self._pipeline.forward(state, call)
        leaves = {key: leaf for key, leaf in self._pipeline.space.items() if is_feature(key, leaf)}
        seen = [
            _per_step(leaf, features(leaf, inputs[key]), inputs)
            for key, leaf in leaves.items()
            if width(leaf) <= MOST_FEATURES and not isinstance(leaf, Scaled)
        ]
        action, turned_action = (
            _per_step(self._action_space, values.float(), steps.before)
            for values in (steps.action, self._pipeline.action_to_network(steps.action, call))
        )
        # Without withheld positions, the place is among the networks' own inputs, as is what a mirror has left out.
        places = [] if any(not piece.angles for piece in self._withheld) else list(seen)
        if outcomes is not None and self._has_goals:
            seen.append(self._nearness(state))
        targets, angle = self._motion(steps, call) if outcomes is None else (outcomes, None)
        return Examples(
            torch.cat([*seen, turned_action], dim=1).cpu(),
            [piece.hidden(call).cpu() for piece in self._withheld],
            torch.cat([action, *places], dim=1).cpu(),
            torch.cat([turned_action, *places], dim=1).cpu(),
            targets,
            angle,
        )

    def _nearness(self, state: Tensors) -> Tensor:
        """Flags for how near each goal is, with which a linear model can predict a sparse reward."""
        achieved, desired = (features(self._space[key], state[key]) for key in GOAL_KEYS)
        poses = (piece.pose for piece in self._pipeline.leaves() if isinstance(piece, RelativeGoal))
        gap = next(poses, Pose()).gap(achieved, desired, torch)
        distance = _per_step(self._space[DESIRED_GOAL], gap.norm(dim=1, keepdim=True), state)
        return (distance <= distance.quantile(torch.linspace(0, 1, 40, device=distance.device))).float()

    def _columns(self, state: Tensors) -> Tensor:
        """(steps, columns): the values that the symmetries move."""
        parts = [
            _per_step(self._space[key], state[key][:, columns].float(), state) for key, columns in self._moved.items()
        ]
        return torch.cat(parts, dim=1)

    def _motion(self, steps: Steps, call: Call) -> tuple[Tensor, Tensor | None]:
        """The change of the frame's vectors within that frame, and its angle. Without one, that of `_columns`."""
        frame, before, after = self._frame, steps.before, steps.after
        if frame is None or not frame.vectors.keys() - {ACTION}:
            change, angle = (self._columns(after) - self._columns(before)).cpu(), None
        else:
            for piece in takewhile(lambda piece: piece is not frame, self._pipeline.leaves()):
                before, after = piece.forward(before, Call()), piece.forward(after, Call())
            vectors = [(key, pair) for key, pairs in frame.vectors.items() if key != ACTION for pair in pairs]
            changes = [(after[key] - before[key])[:, pair] for key, pair in vectors]
            angle = frame.angle(call).cpu()
            change = _turned(torch.cat(changes, dim=1).cpu(), -angle)
        return change, angle


def _moved_columns(transforms: list[Symmetry], withheld: list[Withheld], space: spaces.Dict) -> dict[str, list[int]]:
    """For each key of the observation, the columns that the symmetries name. If they name none, all count."""
    layouts = [getattr(piece, name, {}) for piece in transforms for name in ("positions", "negate")]
    layouts += [{piece.key: piece.indices or []} for piece in withheld]
    named = {
        key: sorted({c for layout in layouts for c in layout.get(key, ())}) for key in space if key != DESIRED_GOAL
    }
    vectors = {key: leaf for key, leaf in space.items() if isinstance(leaf, spaces.Box) and is_feature(key, leaf)}
    every = {key: list(range(width(leaf))) for key, leaf in vectors.items() if len(row_shape(leaf)) == 1}
    return {key: columns for key, columns in named.items() if columns} or every


def _per_step(leaf: spaces.Space, values: Tensor, batch: Tensors) -> Tensor:
    """(steps, width) values. Those with a row for each node or edge are averaged over their graph."""
    if not isinstance(leaf, Rows):
        return values
    counts = batch[COUNTS][:, leaf.column].long()
    sums = values.new_zeros(len(counts), values.shape[1]).index_add_(0, torch.repeat_interleave(counts), values)
    return sums / counts.clamp(min=1)[:, None]


def _turned(pairs: Tensor, angle: Tensor) -> Tensor:
    """Turns (steps, 2 × vectors) values, with x and y side by side, by a (steps, 1) angle."""
    vectors = torch.view_as_complex(pairs.reshape(len(pairs), -1, 2).contiguous())
    return torch.view_as_real(vectors * torch.polar(torch.ones_like(angle), angle)).flatten(1)
