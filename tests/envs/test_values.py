"""What an env gave is what the adapter hands on, and what the policy chose is what the env gets."""

import json
import warnings

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st

from graphher_cli import algorithms
from graphher_cli.envs.adapter import AdaptedEnv
from graphher_cli.envs.checks import ObservationCheck, require_bounded_actions
from graphher_cli.envs.interface import EnvInterface
from graphher_cli.envs.vector import RecordVecEnv
from graphher_cli.errors import UsageError
from graphher_cli.pipelines import Call
from graphher_cli.spaces import RecordSpace
from graphher_cli.spaces.keys import COUNTS, EDGES, LINKS, NODES

BOX = spaces.Box(-1, 1, (2,))
GRAPH = spaces.Graph(BOX, None)
seeded = settings(derandomize=True, deadline=None, database=None, max_examples=50)


class Scripted(gym.Env):
    """Gives the listed observations in turn, and keeps the last action."""

    def __init__(self, observation_space, observations, action_space=BOX):
        self.observation_space, self.action_space = observation_space, action_space
        self.observations = iter(observations)

    def reset(self, *, seed=None, options=None):
        return next(self.observations), {}

    def step(self, action):
        self.action = action
        return next(self.observations), 0.0, False, False, {}


shapes = st.sampled_from([(), (1,), (3,), (2, 2)])
grids = st.sampled_from([(1,), (3,), (2, 2)])
integer_types = st.sampled_from([np.int8, np.int32, np.int64])
starts = st.integers(-3, 3)
boxes = st.one_of(
    st.builds(
        lambda low, size, shape, dtype: spaces.Box(dtype(low), dtype(low + size), shape, dtype),
        st.sampled_from([-300.7, -1, 0, 0.1]),
        st.sampled_from([0.1, 2, 512]),
        shapes,
        st.sampled_from([np.float32, np.float64]),
    ),
    st.builds(lambda low, shape, dtype: spaces.Box(low, low + 9, shape, dtype), starts, shapes, integer_types),
    st.builds(lambda shape: spaces.Box(0, 255, shape, np.uint8), shapes),
)
discretes = st.builds(spaces.Discrete, st.integers(1, 4), start=starts)
leaves = st.one_of(
    boxes,
    discretes,
    st.builds(
        lambda shape, start, dtype: spaces.MultiDiscrete(np.full(shape, 3), dtype, start=np.full(shape, start)),
        grids,
        starts,
        integer_types,
    ),
    st.builds(spaces.MultiBinary, grids),
)
trees = st.recursive(
    leaves,
    lambda children: st.one_of(
        st.dictionaries(st.sampled_from(["b", "a", "action", "step"]), children, min_size=1).map(spaces.Dict),
        st.lists(children, min_size=1, max_size=3).map(spaces.Tuple),
    ),
    max_leaves=4,
)


def dotted(value, prefix=""):
    if not isinstance(value, dict | tuple):
        return {prefix or "observation": value}
    parts = value.items() if isinstance(value, dict) else enumerate(value)
    return {k: v for name, part in parts for k, v in dotted(part, f"{prefix}.{name}".lstrip(".")).items()}


def stacked(space, rows):
    return gym.vector.utils.concatenate(space, rows, gym.vector.utils.create_empty_array(space, len(rows)))


@seeded
@given(trees, st.booleans())
@pytest.mark.slow
def test_every_leaf_reaches_the_algorithm_exactly(space, as_records):
    space.seed(0)
    observations = [space.sample() for _ in range(2)]
    env = Scripted(space, observations)
    if as_records and isinstance(space, spaces.Dict | spaces.Tuple):
        env = Scripted(RecordSpace(space), map(RecordSpace(space).from_dict, observations))
    envs = RecordVecEnv([lambda: AdaptedEnv(env)])
    for observation, found in zip(observations, [envs.reset(), envs.step(np.zeros((1, 2)))[0]], strict=True):
        expected = {key: np.asarray(value)[None] for key, value in dotted(observation).items()}
        assert found.keys() == expected.keys()
        for key, value in expected.items():
            np.testing.assert_array_equal(found[key], value, strict=True)


@seeded
@given(trees, leaves, trees, st.booleans(), st.integers(1, 3))
@pytest.mark.slow
def test_each_node_and_edge_gets_the_row_that_gymnasium_flattens_it_to(node, edge, extra, stack, count):
    rows = {}
    for key, space in {NODES: node, EDGES: edge, "extra": extra}.items():
        space.seed(0)
        rows[key] = space, tuple(space.sample() for _ in range(count))
    links = np.stack([np.arange(count), np.arange(count)[::-1]], axis=1)
    graph = spaces.GraphInstance(stacked(*rows[NODES]), stacked(*rows[EDGES]), links)
    space = spaces.Dict(graph=spaces.Graph(node, edge), extra=spaces.Sequence(extra, stack=stack))
    observation = {"graph": graph, "extra": stacked(*rows["extra"]) if stack else rows["extra"][1]}
    found, _ = AdaptedEnv(Scripted(space, [observation]), max_nodes=4, max_edges=4).reset()
    assert found[COUNTS].tolist() == [count, count] and np.array_equal(found[LINKS][:count], links)
    for key, (space, values) in rows.items():
        assert np.array_equal(found[key][:count], np.float32([spaces.flatten(space, value) for value in values]))


def test_two_nodes_of_two_parts_are_not_read_as_columns():
    part = spaces.Box(0, 9, (1,))
    space = spaces.Dict(graph=GRAPH, rows=spaces.Sequence(spaces.Tuple([part, part])))
    observation = {"graph": spaces.GraphInstance(np.zeros((2, 2)), None, None), "rows": (([1], [2]), ([3], [4]))}
    assert EnvInterface(space, BOX).observe([observation], Call())["rows"].tolist() == [[1, 2], [3, 4]]


def policys_form(space, action, policy_space, rescaled):
    """What a policy that means `action` gives. For an integer Box it aims a little off."""
    if not isinstance(space, spaces.Box):
        return np.reshape(action - getattr(space, "start", 0), policy_space.shape)
    aim = action if space.dtype.kind == "f" else np.clip(action - 0.4, space.low, space.high)
    low, high = space.low.astype(float), space.high.astype(float)
    return np.float32(2 * (aim - low) / (high - low) - 1 if rescaled else aim)


@settings(seeded, max_examples=100)
@given(leaves, st.booleans())
@pytest.mark.slow
def test_the_env_gets_the_action_that_the_policy_chose_also_from_a_saved_model(space, rescale):
    space.seed(0)
    env = Scripted(BOX, [np.zeros(2)] * 5, space)
    adapted = AdaptedEnv(env, rescale_wide_actions=rescale)
    loaded = EnvInterface.from_json(json.loads(json.dumps(adapted.interface.to_json())), trust_code=False)
    for meant in [space.sample(), *([space.low, space.high] if isinstance(space, spaces.Box) else [])]:
        chosen = policys_form(space, meant, adapted.action_space, len(adapted.interface.action_pipeline))
        adapted.step(chosen)
        for action in (env.action, loaded.to_env(np.asarray(chosen))):
            assert action in space
            np.testing.assert_allclose(action, meant, rtol=0, atol=1e-4)


@seeded
@given(st.one_of(boxes, discretes), st.booleans(), st.integers(1, 3))
def test_each_node_gets_the_action_that_the_policy_chose_for_it(row, stack, count):
    row.seed(0)
    space = spaces.Sequence(row, stack=stack)
    env = Scripted(GRAPH, [spaces.GraphInstance(np.zeros((count, 2)), None, None)] * 3, space)
    adapted = AdaptedEnv(env, max_nodes=4, max_edges=1)
    meant = [row.sample() for _ in range(4)]
    adapted.reset()
    adapted.step(np.reshape([policys_form(row, one, row, False) for one in meant], adapted.action_space.shape))
    assert len(env.action) == count and isinstance(env.action, np.ndarray if stack else tuple)
    np.testing.assert_allclose(np.array(env.action), meant[:count], rtol=0, atol=1e-4)
    assert np.array(env.action).dtype == row.dtype


@pytest.mark.parametrize(
    "space", [spaces.MultiDiscrete([[2, 3], [3, 2]]), spaces.MultiBinary([2, 2]), spaces.Box(0, 3, (2,), int)], ids=repr
)
def test_ppo_trains_on_grids_and_integer_boxes(space):
    env = Scripted(BOX, [np.zeros(2)] * 9, space)
    model = algorithms.PPO("MultiInputPolicy", AdaptedEnv(env), n_steps=8, batch_size=8, n_epochs=1, seed=0).learn(8)
    assert env.action in space
    if isinstance(space, spaces.Box):  # the update needs the actions that were drawn, not their integer parts
        assert (model.rollout_buffer.actions % 1).all()


@pytest.mark.parametrize(
    ("leaf", "value", "message"),
    [
        (spaces.Box(0, 255, (2,), np.uint8), [0.0, 0.25], "0.25, which uint8 would turn into 0"),
        (spaces.Box(0, 255, (1,), np.uint8), np.array([256]), "256, which uint8 would turn into 0"),
        (spaces.MultiBinary(1), [np.nan], "nan, which int8"),
        (spaces.Discrete(3), 1.5, "1.5, which int64 would turn into 1"),
        (spaces.Discrete(3, start=1), 0, r"0, which is not in Discrete\(3, start=1\)"),
        (spaces.MultiDiscrete([2, 3]), [2, 2], "2, which is not in MultiDiscrete"),
        (spaces.Dict(cell=spaces.Box(0, 9, (1,), int)), {"cell": [0.5]}, "0.5, which int64"),
    ],
)
def test_a_value_that_its_space_would_change_is_refused_by_key(leaf, value, message):
    env = AdaptedEnv(Scripted(spaces.Dict(desired_goal=leaf), [{"desired_goal": value}]))
    with pytest.raises(UsageError, match=f"'desired_goal' does not fit .*{message}"):
        env.reset()


@pytest.mark.parametrize(
    ("nodes", "links", "message"), [([0, 2], [[0, 1]], "2, which is not in"), ([0, 1], [[0, 0.5]], "0.5, which int32")]
)
def test_so_is_a_graphs(nodes, links, message):
    interface = EnvInterface(spaces.Graph(spaces.Discrete(2), None), BOX)
    with pytest.raises(UsageError, match=message):
        interface.observe([spaces.GraphInstance(nodes, None, links)], Call())


def test_vector_envs_and_records_cut_nothing_either_and_whole_floats_pass():
    pixels = spaces.Box(0, 255, (1,), np.uint8)
    for space, wrap in [
        (pixels, list),
        (spaces.Dict(a=pixels), lambda v: {"a": v}),
        (spaces.Tuple([pixels]), lambda v: (v,)),
    ]:
        envs = RecordVecEnv([lambda space=space, wrap=wrap: Scripted(space, [wrap([7.0]), wrap([0.5])])])
        assert [values.tolist() for values in dotted(envs.reset()).values()] == [[[7]]]
        with pytest.raises(ValueError, match=r"0\.5, which uint8"):
            envs.reset()


def test_any_mask_value_but_zero_allows_its_node():
    space = spaces.Dict(graph=GRAPH, action_mask=spaces.Box(0, 256, (3,)))
    observation = {"graph": spaces.GraphInstance(np.zeros((3, 2)), None, None), "action_mask": [0.5, 0, 256]}
    found = EnvInterface(space, spaces.Discrete(3), "node").observe([observation], Call())
    assert found["action_mask"].tolist() == [1, 0, 1]


def watched(space, observations, actions=BOX, **options):
    check = ObservationCheck(Scripted(space, observations, actions), EnvInterface(space, actions, **options))
    for _ in observations:
        check.reset()
    return check


WIDE = spaces.Box(-np.inf, np.inf, (2,), np.float64)
FAR = [np.array([5e7 + step / 10, step]) for step in range(7)]


def test_positions_that_float32_blurs_are_refused_with_a_fix_that_keeps_them_apart():
    with pytest.raises(UsageError, match=r"'observation' moves by 0.6 .*='\{origin:\{observation:\[50000000,0\]\}\}'"):
        watched(WIDE, FAR).require_resolution()
    pipeline = {"recentre": {"origin": {"observation": [5e7, 0]}}, "clip": {"high": 9}}
    watched(WIDE, FAR, env_pipeline=pipeline).require_resolution()
    found = EnvInterface(WIDE, BOX, env_pipeline=pipeline).observe(FAR, Call())["observation"]
    np.testing.assert_allclose(found, [[step / 10, step] for step in range(7)], atol=1e-6)
    with pytest.raises(UsageError, match="before: clip"):
        EnvInterface(WIDE, BOX, env_pipeline=dict(reversed(pipeline.items())))


@pytest.mark.parametrize(
    ("space", "observations", "key"),
    [
        (spaces.Dict(achieved_goal=WIDE), [{"achieved_goal": value} for value in FAR], "achieved_goal"),
        (spaces.Graph(WIDE, None), [spaces.GraphInstance(np.array(FAR), None, None)], NODES),
    ],
)
def test_far_goals_and_nodes_are_refused_too(space, observations, key):
    with pytest.raises(UsageError, match=f"'{key}' moves by .* in the env"):
        watched(space, observations).require_resolution()


def test_large_values_pass_if_they_are_constant_or_move_far_and_far_actions_do_not():
    observations = [np.array([5e7 + 0.1, 5e7 + 1000.1 * step]) for step in range(7)]
    watched(WIDE, observations).require_resolution()
    with pytest.raises(UsageError, match=r"action space .* so far from 0"):
        watched(WIDE, observations, spaces.Box(5e7, 5e7 + 1, (1,), np.float64)).require_resolution()


def test_a_nan_is_refused_by_key_but_an_infinity_that_a_piece_clips_is_not():
    space = spaces.Dict(lidar=WIDE)
    watched(space, [{"lidar": [0, np.inf]}], env_pipeline={"clip": {}})
    with pytest.raises(UsageError, match="'lidar' holds nan"):
        watched(space, [{"lidar": [0, 0]}, {"lidar": [0, np.nan]}])


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int32, np.int64])
def test_a_types_largest_number_is_no_bound(dtype):
    largest = (np.finfo if np.dtype(dtype).kind == "f" else np.iinfo)(dtype).max
    space = spaces.Box(-largest, largest, (1,), dtype)
    with warnings.catch_warnings(action="error"), pytest.raises(UsageError, match=r"no finite bounds.*clip_action"):
        require_bounded_actions(EnvInterface(BOX, space, rescale_wide_actions=True).action_space)
    clipped = EnvInterface(BOX, space, action_pipeline={"clip_action": {"low": -1, "high": 1}})
    require_bounded_actions(clipped.action_space)


@pytest.mark.parametrize(
    ("bounds", "pipeline", "policys_bounds"),
    [
        ((0, 512), {}, (-1, 1)),
        ((-50, 50), {}, (-1, 1)),
        ((0, 1), {}, (-1, 1)),
        ((-0.01, 0.01), {}, (-1, 1)),
        ((-np.inf, np.inf), {"clip_action": {"low": 0, "high": 512}}, (-1, 1)),
        ((0, 512), {"rescale_action": None}, (0, 512)),
        ((-3, 3), {}, (-3, 3)),
        ((-0.4, 0.4), {}, (-0.4, 0.4)),
    ],
)
def test_only_ranges_that_a_standard_normal_misses_are_rescaled(bounds, pipeline, policys_bounds):
    interface = EnvInterface(BOX, spaces.Box(*bounds, (2,)), action_pipeline=pipeline, rescale_wide_actions=True)
    assert interface.action_space == spaces.Box(*policys_bounds, (2,))


def test_a_mask_of_several_choices_for_each_node_is_never_taken_for_a_mask_of_nodes():
    space = spaces.Dict(graph=GRAPH, action_mask=spaces.Sequence(spaces.MultiBinary(3), stack=True))
    with pytest.raises(UsageError, match="can obey"):
        EnvInterface(space, spaces.Sequence(spaces.Discrete(3)))
    with pytest.raises(UsageError, match="one value for each node"):
        EnvInterface(space, spaces.Discrete(3), "node")
