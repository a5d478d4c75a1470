"""Drops the symmetries that a run's own steps contradict, so that they speed learning up and never cap it."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from graphher_cli.errors import UsageError
from graphher_cli.pipelines import Piece, Pipeline
from graphher_cli.pipelines.geometry import Withheld
from graphher_cli.pipelines.learner import Symmetry
from graphher_cli.spaces.features import Scaled, width
from graphher_cli.spaces.graphs import is_feature
from graphher_cli.training.console import say
from graphher_cli.training.symmetry_testing import SymmetryTest

FIRST_TEST, GROWTH = 2000, 1.5  # The tests come at 2,000 steps, 3,000, 4,500 and so on.
# A symmetry fails if it loses more than a share MARGIN_STEPS / steps of some variance. What it saves in data shrinks as
# the steps grow, while its error stays, so a rough symmetry is of use early and a burden later.
MARGIN_STEPS, LEAST_MARGIN = 300, 0.01
FADE_STEPS = 500  # in which withheld inputs rise to their full size


class Symmetries:
    """The symmetries in a model's pipelines: its `withheld` inputs, and learner pieces such as `mirror` and `shift`."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._withheld = [piece for piece in model.policy.pipeline.leaves() if isinstance(piece, Withheld)]
        self._withheld.sort(key=lambda piece: not piece.angles)  # Positions give directions away, so they come last.
        self._transforms = [piece for piece in model.learner_pipeline.leaves() if isinstance(piece, Symmetry)]
        self._step = 0
        if self._withheld and not hasattr(model, "replay_buffer"):
            raise UsageError(f"Piece '{self._withheld[0].name}' needs replayed transitions. Use buffer=her or replay.")

    def _stands(self, piece: Piece) -> bool:
        return not piece.dropped if isinstance(piece, Withheld) else piece in self._model.learner_pipeline.leaves()

    def update(self, step: int) -> None:
        """Tests the symmetries if that is due. Call it between rollouts."""
        last, self._step = self._step, step
        for withheld in self._withheld:
            withheld.fade_in((step - last) / FADE_STEPS)
        if _tests_by(step) == _tests_by(last) or not any(self.logged().values()):
            return
        device = self._model.device
        with torch.no_grad(), torch.random.fork_rng([device] if device.type == "cuda" else []):
            test = SymmetryTest(self._model, self._withheld, self._transforms)
            failures = dict(test.failures(max(MARGIN_STEPS / step, LEAST_MARGIN), np.random.default_rng(step)))
        for piece, kind in failures.items():
            if isinstance(piece, Withheld):
                piece.drop(test.withheld_values[self._withheld.index(piece)].to(device))
                say(f"step {step:,}: the env's {kind} depends on {piece.name}, so the networks now get those inputs.")
            else:
                self._remove(piece)
                say(f"step {step:,}: the env's {kind} contradicts {piece.name}, so that piece is now left out.")

    def _remove(self, piece: Piece) -> None:
        pipelines = (part for part in self._model.learner_pipeline.modules() if isinstance(part, Pipeline))
        next(pipeline for pipeline in pipelines if piece in list(pipeline)).remove(piece.name)

    def logged(self) -> dict[str, float]:
        """For each symmetry, 1 while it stands and 0 once it is dropped."""
        pieces = (*self._withheld, *self._transforms)
        return {f"symmetry/{piece.scope.lstrip('/')}{piece.name}": float(self._stands(piece)) for piece in pieces}

    def get_state(self) -> dict[str, Any]:
        """What a checkpoint holds. Withheld inputs keep their own state among the policy's weights."""
        removed = [number for number, piece in enumerate(self._transforms) if not self._stands(piece)]
        return {"step": self._step, "removed": removed}

    def set_state(self, state: dict[str, Any]) -> None:
        """Restores what `get_state` gave."""
        self._step = state["step"]
        for number in state["removed"]:
            self._remove(self._transforms[number])


def widened(weights: dict[str, Tensor], policy: Any) -> dict[str, Tensor]:
    """Weights that were trained without `withheld` inputs, with zeros for those of `policy`. Others stay the same."""
    leaves = policy.input_space.items()
    is_old = torch.tensor(
        [not isinstance(leaf, Scaled) for key, leaf in leaves if is_feature(key, leaf) for _ in range(width(leaf))]
    )
    wanted, result = policy.state_dict(), dict(weights)
    for name in weights.keys() & wanted.keys():
        old, new = weights[name], wanted[name]
        if not is_old.all() and old.dim() == 2 and new.shape == (len(old), old.shape[1] + (~is_old).sum()):
            result[name] = old.new_zeros(new.shape)
            # A critic's first layer takes the action after the observation.
            result[name][:, torch.nn.functional.pad(is_old, (0, new.shape[1] - len(is_old)), value=True)] = old
    return result


def _tests_by(step: int) -> int:
    """The number of tests that are due by this step."""
    return 0 if step < FIRST_TEST else 1 + int(math.log(step / FIRST_TEST, GROWTH) + 1e-9)
