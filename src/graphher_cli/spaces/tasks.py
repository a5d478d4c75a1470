"""The leaf of an observation that says which of several tasks an episode plays. It must not import torch."""

from collections.abc import Sequence

from gymnasium import spaces

from graphher_cli.spaces.keys import TASK


class TaskIndex(spaces.Discrete):
    """An index into `names`. It is no feature, so pieces pass it on, until `task_code` turns it into one.

    :param nesting: the class of a task's own observation space, by name.
    """

    def __init__(self, names: Sequence[str], nesting: str = "Dict") -> None:
        super().__init__(len(names))
        self.names, self.nesting = list(names), nesting


def task_names(space: spaces.Space) -> list[str]:
    """The names of the tasks that an observation space tells apart. It is empty without `env.tasks`."""
    leaf = space.spaces.get(TASK) if isinstance(space, spaces.Dict) else None
    return leaf.names if isinstance(leaf, TaskIndex) else []
