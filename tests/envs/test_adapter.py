import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from toy_graph_envs import Whispers, adapted

from graphher_cli.envs.adapter import AdaptedEnv
from graphher_cli.envs.interface import EnvInterface
from graphher_cli.errors import GraphTooLarge, UsageError
from graphher_cli.pipelines import Call
from graphher_cli.spaces.keys import LINKS, NODES

BOX = spaces.Box(-1, 1, (2,))
GRAPH = spaces.Graph(BOX, None)


def test_pyg_data_and_graph_instances_give_the_same_padded_observations():
    ours, theirs = (adapted("Whispers", pyg=pyg) for pyg in (False, True))
    first, second = ours.reset(seed=1)[0], theirs.reset(seed=1)[0]
    assert first in ours.observation_space and all(np.array_equal(first[key], second[key]) for key in first)


def padding_limits(env, **given):
    space = AdaptedEnv(env, **given).observation_space
    return space[NODES].shape[0], space[LINKS].shape[0]


def test_limits_come_from_the_user_then_the_env_then_a_generous_probe():
    env = Whispers(sizes=(3, 20))
    assert padding_limits(env)[0] >= 60
    env.max_nodes, env.max_edges = 20, 25
    assert padding_limits(env) == (20, 25) and padding_limits(env, max_nodes=7) == (7, 25)


def test_probing_leaves_the_envs_random_numbers_as_they_were():
    probed, untouched = Whispers(), Whispers()
    for env in (probed, untouched):
        env.reset(seed=123)
    AdaptedEnv(probed)
    assert np.array_equal(probed.reset()[0].nodes, untouched.reset()[0].nodes)


def test_a_graph_past_the_limit_is_never_cut():
    with pytest.raises(GraphTooLarge, match=r"9 nodes, over the padding limit of 8.*env\.max_nodes=18"):
        adapted("Whispers", sizes=(9, 9)).reset()


@pytest.mark.parametrize(
    ("space", "mode", "action", "expected"),
    [
        (spaces.Discrete(3, start=5), "auto", 1, 6),
        (spaces.MultiDiscrete([2, 2], start=[5, 7]), "auto", [1, 0], [6, 7]),
        (spaces.Sequence(spaces.Discrete(2, start=-1), stack=True), "auto", [0, 1, 1], [-1, 0, 0]),
        (spaces.Sequence(spaces.Box(-1, 1, (1, 2))), "auto", [[1, 0]] * 3, [[[1, 0]]] * 3),
        (BOX, "per_node", [[1, 0]] * 3, [[1, 0]] * 3),
    ],
)
def test_policies_count_actions_from_zero_and_envs_get_their_own_form(space, mode, action, expected):
    interface = EnvInterface(GRAPH, space, mode, max_nodes=3)
    assert np.array(action, interface.action_space.dtype) in interface.action_space
    assert np.array_equal(interface.to_env(np.array(action)), expected)


@pytest.mark.parametrize(
    ("observations", "actions", "mode", "message"),
    [
        (GRAPH, spaces.Sequence(BOX), "graph", "Set policy.action=per_node"),
        (BOX, BOX, "per_node", "needs a graph observation"),
        (GRAPH, BOX, "node", "needs a Discrete action space"),
        (GRAPH, spaces.MultiBinary(2), "per_node", "Box or Discrete action for each node"),
    ],
)
def test_an_action_mode_that_does_not_fit_is_refused(observations, actions, mode, message):
    with pytest.raises(UsageError, match=message):
        EnvInterface(observations, actions, mode)


def test_joints_with_different_action_bounds_are_refused():
    env = gym.wrappers.RescaleAction(gym.make("Hopper-v5"), np.float32([-1, -2, -1]), np.float32([1, 2, 1]))
    with pytest.raises(UsageError, match="same action bounds for every node"):
        AdaptedEnv(env, action="per_node", env_pipeline={"body_graph": {}})


def test_an_observation_of_the_wrong_shape_is_refused_by_key():
    with pytest.raises(UsageError, match=r"'speed' has values of shape \(3,\), but its space says \(2,\)"):
        EnvInterface(spaces.Dict(speed=BOX), BOX).observe([{"speed": np.zeros(3)}], Call())


def test_envs_that_share_an_interface_keep_their_own_history():
    first = AdaptedEnv(gym.make("Whispers-v0", disable_env_checker=True), env_pipeline={"time_feature": {}})
    second = AdaptedEnv(gym.make("Whispers-v0", disable_env_checker=True), first.interface)
    action = np.zeros(first.observation_space[NODES].shape[0], int)
    seen = [first.reset(), second.reset(), first.step(action), first.step(action), second.step(action), first.reset()]
    assert [result[0]["time_left"].item() for result in seen] == [1, 1, 0.75, 0.5, 0.75, 1]
