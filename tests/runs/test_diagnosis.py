"""Each finding on a real run that has its fault, and none for logs of runs that learnt."""

import gymnasium
import numpy as np
import pytest
from tiny_runs import tiny, trained
from toy_run_envs import box

from graphher_cli.runs.diagnosis import diagnose, findings
from graphher_cli.runs.folder import RunFolder


class Cart(gymnasium.Env):
    """Drifts by `speed` on each step, whatever the action, and never gets to its goal."""

    observation_space = gymnasium.spaces.Dict(observation=box(1), achieved_goal=box(1), desired_goal=box(1))
    action_space = box(1)

    def __init__(self, speed=0.1, tolerance=0.15):
        self.speed, self.tolerance = speed, tolerance

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position = np.zeros(1, np.float32)
        return self.observe(), {}

    def observe(self):
        return {"observation": self.position, "achieved_goal": self.position, "desired_goal": -np.ones(1, np.float32)}

    def compute_reward(self, achieved_goal, desired_goal, info):
        return -1.0 * (np.abs(achieved_goal - desired_goal)[..., 0] > self.tolerance)

    def step(self, action):
        self.position = self.position + np.float32(self.speed)
        return self.observe(), -1.0, False, False, {"is_success": False}


class Jiggle(gymnasium.Env):
    """Succeeds if two actions in a row differ. Nothing changes in what it shows, so only noise can do that."""

    observation_space = action_space = box(1)

    def reset(self, *, seed=None, options=None):
        self.previous = None
        return np.zeros(1, np.float32), {}

    def step(self, action):
        jiggled, self.previous = bool(self.previous != action[0]), action[0]
        return np.zeros(1, np.float32), 0.0, False, False, {"is_success": jiggled}


gymnasium.register("Cart-v0", Cart, max_episode_steps=7)
gymnasium.register("Jiggle-v0", Jiggle, max_episode_steps=2)
CART = tiny("Point", "her", "ddpg", "env.id=Cart-v0", "total_steps=60")
LONG_EPISODES = ("env.max_episode_steps=300", "total_steps=320", "n_envs=1", "algo.buffer_size=600")
LONG_EPISODES += ("algo.learning_starts=300", "algo.batch_size=512", "eval.episodes=0")
FINAL_GOALS = ("buffer.goal_selection_strategy=final", "env.kwargs.speed=0.003", "env.kwargs.tolerance=0.001")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "setting", "overrides"),
    [
        ("no_updates", "algo.learning_starts", [*CART, "algo.learning_starts=60"]),
        ("goal_unmoved", "no scene", [*CART, "env.kwargs.speed=0"]),
        ("all_rewarded", "buffer.goal_selection_strategy=final", [*CART, "env.kwargs.speed=0.01"]),
        ("none_rewarded", "buffer.horizon", [*CART, *LONG_EPISODES, *FINAL_GOALS]),
        ("evaluation_gap", "algo.ent_coef", tiny("Point", "rollout", "a2c", "env.id=Jiggle-v0", "total_steps=80")),
        ("no_success", "curriculum", CART),
    ],
)
def test_a_run_with_one_fault_gets_that_finding(kind, setting, overrides, capsys):
    finding, *_ = diagnose(RunFolder(trained("run", overrides)))
    assert finding.kind == kind
    assert setting in str(finding)
    assert f"hint: {finding}" in capsys.readouterr().err


SYMPTOMS = {"train/n_updates": 9, "her/rewarded_share": 1, "result/episodes": 10}  # A run that learns can show these.


def kinds(config=(), returns=(-50,) * 6, logged=(), **last):
    rows = [
        {"step": 100 * row, "result/return": value} | SYMPTOMS | dict(logged) for row, value in enumerate(returns, 1)
    ]
    rows[-1] |= {f"eval/{name}": value for name, value in last.items()}
    return [finding.kind for finding in findings(dict(config), rows)]


def test_symptoms_count_only_in_a_run_that_did_not_learn():
    assert kinds(success_rate=0.4) == kinds() == ["all_rewarded"]
    assert kinds(success_rate=0.5) == []
    assert kinds({"pass_mark": {"success_rate": 0.3}}, success_rate=0.4) == []
    assert kinds({"pass_mark": {"mean_return": -60}}, **{"return": -50}) == []
    assert kinds(returns=(-50, -48, -40, -30, -21, -20)) == []
    assert kinds(returns=(-50, -30, -40, -30, -45, -25))  # a rise that is within the noise


def test_a_failing_run_gets_a_hint_also_where_no_cause_shows():
    assert kinds(returns=(-50, -48, -40, -30, -21, -20), success_rate=0) == ["still_learning"]
    assert kinds(logged={"her/rewarded_share": 0.5, "result/success": 1}, success_rate=0) == ["rare_success"]


def test_plays_successes_are_not_put_down_to_the_policys_noise():
    logged = {"result/success": 6, "play/share": 0.6, "play/success_rate": 1}
    assert kinds(logged=logged, success_rate=0) == ["only_play_succeeds"]
    assert kinds(logged=logged | {"play/share": 0.1, "play/success_rate": 0}, success_rate=0) == ["evaluation_gap"]


def test_a_dense_reward_is_expected_to_reward_every_row():
    assert "all_rewarded" not in kinds(returns=(-3.1415,) * 6)


def test_a_first_release_run_without_updates_is_told_by_its_config():
    rows = [{"step": 1000}]
    assert [one.kind for one in findings({"algo": {"learning_starts": 1000}}, rows)] == ["no_updates"]
    assert findings({"algo": {"learning_starts": 100}}, rows) == []
