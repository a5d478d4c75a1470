import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from tiny_runs import rows, train, trained, unregistered
from toy_part_envs import Columns

from graphher_cli.envs.goal_wrapper import GoalWrapper, Place, charge_early_endings
from graphher_cli.runs.folder import RunFolder
from graphher_cli.spaces.keys import ENV_REWARD, GOAL_REWARD

PLACES = {
    "columns": (Place(columns=[1, 2]), Place(columns=[-2, -1])),
    "info": (Place(columns=[1, 2]), Place(info="goal")),
    "key": (Place("state", columns=[1, 2]), Place("target")),
}


@pytest.mark.parametrize("where", PLACES)
def test_goals_are_found_and_the_desired_one_leaves_the_observation(where):
    bare = Columns(where, speed=1)
    env = GoalWrapper(bare, *PLACES[where], tolerance=0.01)
    for seed in range(2):
        env.reset(seed=seed)
        missed = env.step(np.zeros(2))
        observation, reward, _, _, info = env.step(bare.goal - bare.position)
        assert observation in env.observation_space and "target" not in observation
        assert np.array_equal(observation["desired_goal"], bare.goal)
        assert np.array_equal(observation["state" if where == "key" else "observation"], [2, *bare.position])
        assert (missed[1], missed[4]["is_success"], reward, info["is_success"]) == (-1, False, 0, True)


def test_hindsight_applies_with_nothing_else_said():
    goal = "env.goal={achieved:{key:state,columns:[1,2]},desired:{key:target},tolerance:0.2}"
    run = trained("run", unregistered("Columns", "td3", "mlp", "env.kwargs.where=key", "env.drop_keys=[mission]", goal))
    assert float(rows(run, "metrics")[-1]["her/rewarded_share"]) > 0


@pytest.mark.parametrize(
    ("goals", "message"),
    [
        ("achieved:[1,7],desired:[3,4]", "column 7 of 5"),
        ("achieved:[1],desired:[3,4]", "1 and 2 values"),
        ("achieved:[1],desired:{info:goal}", "env.goal.desired.columns"),
        ("achieved:[1,2],desired:{info:gaol}", "Did you mean 'goal'"),
        ("achieved:{key:hand},desired:[3,4]", "reads the key 'hand'"),
        ("achieved:[1,2],desired:{value:[1]}", "1 and 2 values"),
        ("achieved:[1,2],desired:{offset:[1,1],info:goal}", "set nothing beside it"),
        ("achieved:[1,2]", "no 'env.goal.desired'"),
    ],
)
def test_a_wrong_place_is_refused(goals, message, capsys):
    assert train("run", unregistered("Columns", "td3", "mlp", f"env.goal={{{goals},tolerance:0.1}}")) == 2
    assert message in capsys.readouterr().err


class Ledge(gym.Env):
    """Walk along a line to a goal. Falling off its low end costs 3, and `success` is given only on success."""

    observation_space, action_space = spaces.Box(-9, 9, (2,)), spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        self.state = np.float32([0, 2])
        return self.state, {}

    def step(self, action):
        self.state = self.state + np.float32([action[0], 0])
        fell, won = self.state[0] < -0.5, self.state[0] == 2
        return self.state, -3.0 if fell else 0.5, fell or won, False, {"success": True} if won else {}


gym.register("Ledge-v0", Ledge)


def walk(moves, gamma=0.9, limit=10):
    env = GoalWrapper(gym.make("Ledge-v0", limit, True), Place(columns=[0]), Place(columns=[1]), 0.1)
    env = charge_early_endings(env, gamma, None)
    env.reset()
    return [env.step([move]) for move in moves]


def test_every_step_has_the_envs_own_reward_and_one_success_flag():
    infos = [step[4] for step in walk([1, 1])]
    assert [(info["is_success"], info[ENV_REWARD]) for info in infos] == [(False, 0.5), (True, 0.5)]


@pytest.mark.parametrize(("reward", "paid"), [("tolerance", [0, -1]), ("flag", [-1, 0]), ("env", [0.5, 0.5])])
def test_the_reward_is_the_chosen_one_and_the_tolerance_test_stays_at_hand(reward, paid):
    env = GoalWrapper(Ledge(), Place(columns=[0]), Place(value=[1.0]), 0.1, reward)
    env.reset()
    steps = [env.step([1]), env.step([1])]  # The first meets the goal, and the second raises the flag.
    assert [step[1] for step in steps] == paid
    assert [step[4].get(GOAL_REWARD) for step in steps] == ([None, None] if reward == "tolerance" else [0, -1])


def test_an_offset_counts_from_each_start_and_each_column_may_have_its_own_tolerance():
    bare = Columns("columns", speed=1)
    env = GoalWrapper(bare, Place(columns=[1, 2]), Place(offset=[0.3, 0.2]), [0.01, 0.25])
    for seed in range(2):
        goal = env.reset(seed=seed)[0]["achieved_goal"] + [0.3, 0.2]
        steps = [env.step(np.array(move)) for move in ([0.2, 0], [0.1, 0])]
        assert [step[1] for step in steps] == [-1, 0] and np.array_equal(steps[1][0]["desired_goal"], goal)


class Flagged(Ledge):
    """Has a flag at every step."""

    def step(self, action):
        *rest, info = super().step(action)
        return *rest, {"success": False} | info


gym.register("Flagged-v0", Flagged)


@pytest.mark.parametrize(
    ("env_id", "given", "settled"),
    [
        ("Flagged-v0", "", ("flag", 20)),
        ("Ledge-v0", ",tolerance:0.1", ("tolerance", 0.1)),
        ("Ledge-v0", ",reward:env", ("env", 20)),
    ],
)
def test_what_the_goal_leaves_open_is_measured_stored_and_kept(env_id, given, settled):
    words = [f"env.id={env_id}", f"env.goal={{achieved:[1],desired:{{offset:[100]}}{given}}}", "buffer=replay"]
    words = unregistered("Columns", "td3", "mlp", "env.max_episode_steps=5", *words)
    goal = RunFolder(trained("run", words)).read_config()["env"]["goal"]
    assert (goal["reward"], goal["tolerance"]) == settled and train("run", words) == 0


@pytest.mark.parametrize("reward", ["auto", "tolerance"])
def test_init_from_takes_the_inputs_that_its_sources_reward_gave(reward):
    words = ["env.id=Flagged-v0", "env.goal={achieved:[1],desired:{offset:[100]}}", "buffer=her", "scene=null"]
    words = unregistered("Columns", "td3", "mlp", "env.max_episode_steps=5", *words)
    runs = trained("first", words, f"+env.goal.reward={reward}"), trained("second", words, "init_from=first")
    assert {RunFolder(run).read_config()["env"]["goal"]["reward"] for run in runs} == {reward.replace("auto", "flag")}


def test_without_a_flag_a_tolerance_is_asked_for(capsys):
    assert train("run", unregistered("Columns", "td3", "mlp", "env.goal={achieved:[1,2],desired:[3,4]}")) == 2
    assert "Set env.goal.tolerance" in capsys.readouterr().err


def test_without_hindsight_only_an_early_ending_away_from_the_goal_is_charged():
    assert [walk(moves)[-1][1] for moves in ([-1], [0, -1], [1, 1])] == pytest.approx([-10, -10, 0])
    assert walk([0, -1], limit=2)[-1][1] == -1


class Walk(gym.Env):
    """Visits the given distances from its goal, pays their negatives, has no flag, and ends at the last."""

    observation_space = spaces.Dict({key: spaces.Box(0, 9, (1,)) for key in ("achieved_goal", "desired_goal")})

    def __init__(self, distances):
        self.distances = list(distances)

    def step(self, action):
        distance = self.distances.pop(0)
        goals = {"achieved_goal": np.array([distance]), "desired_goal": np.zeros(1)}
        return goals, -distance, not self.distances, False, {}


@pytest.mark.parametrize(("distances", "last_reward"), [([3, 1, 2], -30), ([3, 2, 0.1], -0.1)])
def test_without_a_flag_an_ending_is_a_crash_if_a_nearer_step_went_on(distances, last_reward):
    env = charge_early_endings(Walk(distances), 0.9, None)
    assert [env.step(None)[1] for _ in distances][-1] == pytest.approx(last_reward)
