"""How a relay guides exploration."""

import numpy as np
import torch

from graphher_cli.algorithms.exploration import RelayExplorer
from graphher_cli.buffers import Relay
from graphher_cli.spaces.graphs import Batch

# One effector is far from the object, and the other is at it.
BATCH = Batch(
    observation=torch.tensor([[0.0, 0], [1.99, 0]]),
    achieved_goal=torch.tensor([[2.0, 0], [2, 0]]),
    desired_goal=torch.tensor([[9.0, 0], [9, 0]]),
)


def explorer(**relay):
    return RelayExplorer(relay=Relay([0, 1], **relay), rng=np.random.default_rng(0))


def fingers(batch=BATCH, step=0, **relay):
    return explorer(grip_action=2, **relay).steer(batch, np.zeros((2, 3)), step)[:, 2].tolist()


def test_the_helper_task_is_set_only_while_the_effector_is_far_from_the_object():
    task = explorer(guide_share=1).task(BATCH)
    assert [task[key][:, 0].tolist() for key in ("helper", "achieved_goal", "desired_goal")] == [[1, 0], [0, 2], [2, 9]]
    assert "helper" not in explorer(guide_share=0).task(BATCH)


def test_an_effector_that_is_to_release_its_placed_object_is_left_alone():
    placed = Batch(BATCH | {"observation": torch.zeros(2, 2), "desired_goal": torch.tensor([[2.0, 0], [9, 0]])})
    assert explorer(guide_share=1, release=True).task(placed)["helper"][:, 0].tolist() == [0, 1]
    assert fingers(placed, grip_share=1, release=True) == [0, 1]
    assert explorer(guide_share=1).task(placed)["helper"].all()


def test_the_fingers_close_at_the_object_and_open_elsewhere_until_that_fades():
    assert fingers(grip_closes=1, grip_share=1) == [-1, 1]
    assert fingers(step=1000, grip_share=1, grip_half_life=None) == [1, -1]
    assert fingers(step=1000, grip_share=1, grip_half_life=10) == fingers(grip_share=0) == [0, 0]
