import math

import numpy as np
import pytest
import torch
from gymnasium import spaces
from toy_goal_envs import make

from graphher_cli import algorithms
from graphher_cli import pipelines as p
from graphher_cli.envs.interface import EnvInterface
from graphher_cli.errors import UsageError
from graphher_cli.pipelines import Call, Pipeline
from graphher_cli.spaces.graphs import NodeRows, graph_spaces
from graphher_cli.spaces.keys import COUNTS, NODES

BOX = spaces.Box(-9, 9, (2,))
GOALS = spaces.Dict(observation=BOX, achieved_goal=BOX, desired_goal=BOX)
MIXED = spaces.Dict(observation=BOX, gear=spaces.Discrete(3, start=1), achieved_goal=BOX, desired_goal=BOX)
STEP = spaces.Dict({"observation": BOX, "next.observation": BOX, "action": BOX, "reward": spaces.Box(-1, 1, (1,))})
ROW = {"observation": [[3.0, -4]], "gear": [2], "achieved_goal": [[1.0, 1]], "desired_goal": [[4.0, 0]]}
TURN = 3 - math.atan2(-4, 3)


def tensors(**columns):
    return {key: torch.tensor(values) for key, values in columns.items()}


@pytest.mark.parametrize(
    ("pieces", "changes"),
    [
        ([p.Clip(-2, 2, ["observation"])], {"observation": [[2, -2]]}),
        ([p.OneHot()], {"gear": [[0, 1, 0]]}),
        ([p.Flatten()], {"observation": [[0, 1, 0, 3, -4]], "gear": None}),
        ([p.Select(["observation", "gear"])], {"achieved_goal": None, "desired_goal": None}),
        ([p.Select(drop=["gear"], indices={"observation": [1]})], {"gear": None, "observation": [[-4]]}),
        ([p.RelativeGoal()], {"relative_goal": [[3, -1]]}),
        ([p.RelativeGoal(), p.RelaySlots()], {"relative_goal": [[3, -1]], "helper_goal": [[0, 0]], "helper": [[0]]}),
        ([p.Periodic(indices=[0], folds=2)], {"periodic": [[math.sin(6), math.cos(6)]]}),
        ([p.Periodic(indices=[0], heading=(0, 1))], {"periodic": [[math.sin(TURN), math.cos(TURN)]]}),
        ([p.CloseUp(2.0)], {"close_up": [[math.tanh(1.5), math.tanh(-2)]]}),
        ([p.Normalise(clip=3.5)], {"observation": [[3, -3.5]], "desired_goal": [[3.5, 0]]}),
        (
            [p.Frame((0, 1), {"observation": [(0, 1)]}, {"achieved_goal": [1]})],
            {"observation": [[5, 0]], "heading": [[math.atan2(-4, 3)]], "achieved_goal": [[1, 1 - math.atan2(-4, 3)]]},
        ),
    ],
    ids=lambda value: type(value[-1]).__name__ if isinstance(value, list) else "",
)
def test_each_piece_gives_what_its_space_promises_and_leaves_its_input_alone(pieces, changes):
    pipeline, batch = Pipeline(pieces, MIXED), tensors(**ROW)
    output = pipeline(batch)
    expected = {key: values for key, values in (ROW | changes).items() if values is not None}
    assert set(output) == set(expected) == set(pipeline.space)
    assert all(np.allclose(output[key], values, atol=1e-6) for key, values in expected.items())
    torch.testing.assert_close(batch, tensors(**ROW))


def test_helper_rows_move_the_relative_goal_to_its_own_slot():
    output = Pipeline([p.RelativeGoal(), p.RelaySlots()], MIXED)(tensors(**ROW, helper=[[1.0]]))
    assert (output["relative_goal"].tolist(), output["helper_goal"].tolist()) == ([[0, 0]], [[3, -1]])


def test_both_goals_share_statistics_which_change_only_while_learning():
    pipeline = Pipeline([p.Normalise(min_deviation=0.5)], GOALS)
    batch = tensors(observation=[[7.0, 0], [7, 4]], achieved_goal=[[0.0, 0], [0, 0]], desired_goal=[[2.0, 2], [2, 2]])
    pipeline(batch, Call(learning=True))
    for _ in range(2):
        output = pipeline(batch | tensors(observation=[[8.0, 4], [7, 99]]), Call(exploring=True))
        assert output["observation"].tolist() == [[2, 1], [0, 5]]
        assert (output["achieved_goal"] == -1).all() and (output["desired_goal"] == 1).all()


def test_history_restarts_for_each_env_on_its_own_and_never_touches_the_goals():
    pipeline, history = Pipeline([p.FrameStack(3), p.TimeFeature(4)], GOALS), {}
    for step, starts in enumerate([[True, True], [False, False], [False, True], [False, False]]):
        batch = {key: torch.full((2, 2), float(step)) for key in GOALS}
        output = pipeline(batch, Call(episode_start=torch.tensor(starts), history=history))
    assert output["observation"][:, :, 0].tolist() == [[1, 2, 3], [2, 2, 3]]
    assert output["time_left"].tolist() == [[0.25], [0.75]]
    assert output["desired_goal"] is batch["desired_goal"]


@pytest.mark.parametrize(
    ("spec", "seen_range", "action", "expected"),
    [
        ({"clip_action": {}}, (0, 10), [-3, 4], [0, 4]),
        ({"clip_action": {"low": 2, "high": 3}}, (2, 3), [0, 9], [2, 3]),
        ({"rescale_action": {}}, (-1, 1), [-1, 0.5], [0, 7.5]),
        ({"rescale_action": {}, "clip_action": {"high": 4}}, (-1, 1), [0, 2], [2, 4]),
    ],
)
def test_action_pieces_are_fitted_from_the_env_backwards(spec, seen_range, action, expected):
    interface = EnvInterface(BOX, spaces.Box(0, 10, (2,)), action_pipeline=spec)
    assert interface.action_space == spaces.Box(*seen_range, (2,))
    assert interface.to_env(np.float32(action)).tolist() == expected


def steps(rows=200):
    torch.manual_seed(0)
    return {key: torch.rand(rows, *leaf.shape) for key, leaf in STEP.items()}


def test_reward_scale_changes_rewards_only():
    torch.testing.assert_close(Pipeline([p.RewardScale(3)], STEP)(steps()), steps() | {"reward": 3 * steps()["reward"]})


def test_a_mirror_reflects_half_of_the_transitions_whole():
    mirror = p.Mirror(positions={"observation": [0]}, centre=2.0, negate={"action": [0]}, swap={"action": [(0, 1)]})
    batch = steps()
    output = Pipeline([mirror], STEP)(batch)
    mirrored = output["observation"][:, 0] > 2
    assert 70 < mirrored.sum() < 130
    for key in ("observation", "next.observation"):
        batch[key][mirrored, 0] = 4 - batch[key][mirrored, 0]
    batch["action"][mirrored] = batch["action"][mirrored].flip(1) * torch.tensor([-1, 1])
    torch.testing.assert_close(output, batch)


def test_a_shift_moves_every_node_of_a_transition_alike_even_as_the_graph_grows():
    graph = graph_spaces(5, 5, 2)
    space = spaces.Dict(graph | {f"next.{key}": leaf for key, leaf in graph.items()})
    space["action"], space["reward"] = NodeRows(-1, 1, (5, 1)), STEP["reward"]
    batch = {NODES: torch.zeros(3, 2), f"next.{NODES}": torch.zeros(4, 2), "reward": torch.zeros(2, 1)}
    batch |= {COUNTS: torch.tensor([[1, 0], [2, 0]]), f"next.{COUNTS}": torch.tensor([[3, 0], [1, 0]])}
    shift = p.Shift({NODES: [1]}, 0.5)
    shift.output_space(space)
    output = shift(batch, Call())
    first, second = output[NODES][:2, 1].tolist()
    assert first != second and max(abs(first), abs(second)) <= 0.5 and not batch[NODES].any()
    assert output[NODES].tolist() == [[0, first], [0, second], [0, second]]
    assert output[f"next.{NODES}"].tolist() == [[0, first]] * 3 + [[0, second]]


def test_in_a_frame_turning_the_world_turns_the_action_and_the_critic_sees_the_networks_own_action():
    frame = {"heading": [0, 1], "vectors": {"observation": [[0, 1]], "action": [[0, 1]]}}
    pipeline = {"frame": frame, "select": {"keys": ["observation"]}}
    policy = {"net_arch": [8], "pipeline": pipeline}
    model = algorithms.DDPG("MultiInputPolicy", make("Puck"), policy_kwargs=policy, learning_starts=0, seed=0)
    (x, y), turned = (model.predict(dict.fromkeys(GOALS, np.float32(at)))[0] for at in ([0.3, 0.4], [-0.4, 0.3]))
    assert np.allclose(turned, [-y, x], atol=1e-6) and abs(x) > 1e-3
    model.gradient_steps = 0
    (batch,) = model.learn(20)._minibatches(1, 10)
    torch.testing.assert_close(batch.actions, model.actor(batch.inputs).detach())


@pytest.mark.parametrize(
    ("piece", "space", "message"),
    [
        (p.Normalise(["gear"]), MIXED, "only Box features"),
        (p.Clip(keys=["observaton"]), MIXED, "Did you mean 'observation'"),
        (p.Select(indices={"observation": [2]}), MIXED, "index 2 of 'observation', which has 2 values"),
        (p.FrameStack(keys=["desired_goal"]), MIXED, "cannot stack goals"),
        (p.TimeFeature(), MIXED, "no time limit"),
        (p.RelativeGoal(), spaces.Dict(observation=BOX), "needs the key 'achieved_goal'"),
        (p.Mirror(negate={"observation": [0]}), MIXED, "needs replayed transitions"),
        (p.ClipAction(), spaces.Dict(action=spaces.Discrete(2)), "needs continuous actions"),
        (p.RescaleAction(), spaces.Dict(action=spaces.Box(-np.inf, np.inf, (1,))), "needs a finite range"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_piece_that_does_not_fit_its_input_says_why(piece, space, message):
    with pytest.raises(UsageError, match=message):
        Pipeline([piece], space)


@pytest.mark.parametrize(
    ("high", "spreads", "expected"),
    [
        (np.inf, [1e-6, 1e-11], [1, 0]),
        (np.inf, [1e4, 1e-6], [1, 0]),
        ([1e5, 1e-5], [1e4, 1e-6], [1, 1]),
    ],
    ids=["a leaf in small units", "noise beside a signal", "a column declared small"],
)
def test_normalise_magnifies_small_units_but_not_noise(high, spreads, expected):
    high = np.broadcast_to(high, 2).astype(np.float32)
    pipeline = Pipeline([p.Normalise()])
    pipeline.output_space(spaces.Dict(x=spaces.Box(-high, high)))
    rows = torch.randn(200, 2, generator=torch.Generator().manual_seed(0)) * torch.tensor(spreads)
    assert pipeline({"x": rows}, Call(learning=True))["x"].std(0).tolist() == pytest.approx(expected, abs=0.01)


def test_normalise_keeps_a_column_silent_until_training_has_seen_it_leave_zero():
    pipeline = Pipeline([p.Normalise()], space=spaces.Dict(x=spaces.Box(-9, 9, (2,))))
    new = {"x": torch.tensor([[2.0, 3.0]])}
    pipeline({"x": torch.tensor([[-1.0, 0.0], [1.0, 0.0]])}, Call(learning=True))
    assert pipeline(new, Call())["x"].tolist() == [[2, 0]]
    assert pipeline(new, Call(learning=True))["x"][0, 1] > 1
