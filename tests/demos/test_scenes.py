"""Demonstrations show a scene, and those with many objects are stored as the same real steps would be."""

from pathlib import Path

import h5py
import minari
import numpy as np
import pytest
from cube_controller import TowerBuilder

from graphher_cli.config.constructors import buffer_constructor
from graphher_cli.config.request import Request
from graphher_cli.demos import write_dataset
from graphher_cli.envs.adapter import AdaptedEnv
from graphher_cli.envs.factory import make_env
from graphher_cli.errors import UsageError
from graphher_cli.training.checks import check

PUSHER = "scene_envs:Pusher-v0"


def push(observation):
    """Gets behind the disc, and then pushes it toward the goal."""
    finger, disc, goal = (observation[key] for key in ("observation", "achieved_goal", "desired_goal"))
    ahead = (goal - disc) / np.linalg.norm(goal - disc)
    behind = disc - 55 * ahead - finger
    move = 20 * ahead + behind / 2 if np.linalg.norm(behind) < 20 else behind
    return (move / 30 * (np.linalg.norm(goal - disc) > 20)).clip(-1, 1).astype(np.float32)


def searched(controller):
    write_dataset("set", make_env(PUSHER), controller, episodes=10)
    with check(Request.parse(["env=gym", f"env.id={PUSHER}", "buffer=her", "demos.source=set"]).draft()) as checked:
        return checked.settings.scene, checked.task.scene_search.steps


def test_a_scene_is_found_in_demonstrations_without_a_step():
    scene, steps = searched(push)
    assert (steps, scene["found_in"], scene["in_demonstrations"]) == (0, 500, True)
    assert (scene["tolerance"], scene["effector"]["position"], scene["mirrors"]) == (40, [0, 1], {"x": 500, "y": 500})


def test_trials_find_the_scene_where_the_demonstrations_never_move_the_object():
    scene, steps = searched(lambda _: np.zeros(2, np.float32))
    assert steps == scene["found_in"] > 0
    assert "in_demonstrations" not in scene


@pytest.mark.slow
def test_towers_are_divided_and_credited_as_real_episodes_and_judged_by_the_envs_own_reward():
    env = make_env("graphher/FetchStack-v0", {"n_objects": 2})
    write_dataset("set", env, TowerBuilder(), episodes=2)
    task = ["env=fetch_stack", "env.kwargs.n_objects=2", "buffer=her", "++pipeline.action.rescale_action=null"]
    draft = Request.parse([*task, "demos.source=set"]).draft()
    with check(draft) as checked:
        demonstrations, adapted = checked.demonstrations, AdaptedEnv(env, checked.task.interface)
    buffer_class, options = buffer_constructor(checked.settings.buffer, None)
    buffer = buffer_class(1000, adapted.observation_space, adapted.action_space, env=env, device="cpu", **options)
    dataset = minari.MinariDataset("set/data")
    for episode, metadata in zip(dataset, dataset.storage.get_episode_metadata(range(2)), strict=True):
        seen = batched(adapted.reset(seed=metadata["seed"])[0])
        for action in episode.actions:
            following, reward, _, ended, info = adapted.step(action)
            info["TimeLimit.truncated"] = ended
            buffer.add(seen, seen := batched(following), action[None], np.array([reward]), np.array([ended]), [info])
    assert demonstrations.store.n_episodes == buffer.store.n_episodes >= 4
    assert (demonstrations.steps, demonstrations.returns.tolist()) == (200, [e.rewards.sum() for e in dataset])
    rows = np.arange(len(buffer.store) + buffer.store.n_episodes)
    shown, real = (
        store.table.take(rows, list(buffer.store.table.space)) for store in (demonstrations.store, buffer.store)
    )
    for key, values in real.items():
        np.testing.assert_allclose(shown[key], values, atol=1e-6, err_msg=key)

    with h5py.File(Path("set/data/main_data.hdf5"), "a") as file:
        file["episode_1/rewards"][15:20] = -1  # This is the reward of the one cube in focus.
    with pytest.raises(UsageError, match=r"episode 1: 'rewards' holds -1 at step 15, .* gives -2"), check(draft):
        pass


def batched(observation):
    return {key: value[None] for key, value in observation.items()}
