"""The pieces that tell the networks which task a row belongs to."""

import hashlib

import numpy as np
import torch
from gymnasium import spaces

from graphher_cli.errors import UsageError
from graphher_cli.pipelines.piece import Call, Piece, Tensors
from graphher_cli.spaces.features import Scaled, dict_space
from graphher_cli.spaces.keys import COUNTS, TASK
from graphher_cli.spaces.tasks import TaskIndex, task_names

SIZE = 64  # The codes of 50 tasks are then linearly independent, as one-hot vectors are.
MAGNITUDE = 0.25


class TaskCode(Piece):
    """Replaces the index `task` with a fixed code of signs that follows from the task's name.

    So no weight depends on the number or the order of the tasks, and a policy can go on to another set of them.
    """

    places = ("input",)
    keeps_columns = True
    codes: torch.Tensor

    def output_space(self, space: spaces.Dict) -> spaces.Dict:
        """Makes the codes."""
        if not (names := task_names(space)):
            raise UsageError(f"Piece '{self.name}' needs the key '{TASK}' of env.tasks. Remove what changes it.")
        digests = [list(hashlib.shake_128(name.encode()).digest(SIZE // 8)) for name in names]
        bits = np.unpackbits(np.array(digests, np.uint8), axis=1)
        self.register_buffer("codes", torch.tensor(np.where(bits, MAGNITUDE, -MAGNITUDE)).float(), persistent=False)
        return dict_space(space.spaces | {TASK: Scaled(-MAGNITUDE, MAGNITUDE, (SIZE,))})

    def forward(self, batch: Tensors, call: Call) -> Tensors:
        """Looks each row's code up."""
        return batch | {TASK: self.codes.index_select(0, batch[TASK].long().flatten())}


class OneTask(Piece):
    """Adds the index `task` to the observations of one task's own env, as the env of all the `tasks` would."""

    places = ("env",)

    def __init__(self, tasks: list[str], index: int) -> None:
        super().__init__()
        self.tasks, self.position = tasks, index

    def output_space(self, space: spaces.Dict) -> spaces.Dict:
        """Adds the index."""
        return dict_space(space.spaces | {TASK: TaskIndex(self.tasks)})

    def forward(self, batch: Tensors, call: Call) -> Tensors:
        """Adds the index."""
        rows = batch[COUNTS] if COUNTS in batch else next(iter(batch.values()))
        return batch | {TASK: torch.full((rows.shape[0],), float(self.position))}
