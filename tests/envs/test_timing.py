"""An action repeat changes what the learner sees, and no count of steps."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from tiny_runs import assert_logs_agree, assert_same_run, info, resume, rows, tiny, train, trained

import graphher_cli
from graphher_cli.envs.goal_wrapper import GoalWrapper, Place
from graphher_cli.envs.interface import EnvInterface
from graphher_cli.envs.outcomes import SuccessRule
from graphher_cli.envs.vector import RecordVecEnv
from graphher_cli.envs.vector.tracker import EpisodeTracker
from graphher_cli.runs.folder import RunFolder
from graphher_cli.training.building import wrap_for_training


class Clock(gym.Env):
    """Observes and pays the number of its step. Its flag is up at the second alone."""

    observation_space, action_space = spaces.Box(0, 99, (1,)), spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return np.float32([0]), {}

    def step(self, action):
        self.steps += 1
        return np.float32([self.steps]), self.steps, False, False, {"success": self.steps == 2}


class Ending(Clock):
    """Ends with its success, and again without one."""

    def step(self, action):
        observation, reward, _, _, info = super().step(action)
        return observation, reward, self.steps in (2, 4), False, info


gym.register("Ending-v0", Ending, max_episode_steps=9)


@pytest.mark.parametrize(("has_goal", "rewards"), [(False, [6, 15, 7, 6]), (True, [-1, 0, -1, -1])])
def test_the_learner_sees_decisions_and_the_logs_see_env_steps(has_goal, rewards):
    env = GoalWrapper(Clock(), Place(), Place(value=[6]), 0.1) if has_goal else Clock()
    interface = EnvInterface(env.observation_space, env.action_space, action_repeat=3)
    envs = EpisodeTracker(
        RecordVecEnv([lambda: wrap_for_training(env, interface, SuccessRule("success"), 0, 0, limit=7)])
    )
    envs.reset()
    steps = [envs.step(np.zeros((1, 1))) for _ in range(3)]
    envs.set_attr("truncates", True)
    steps.append(envs.step(np.zeros((1, 1))))
    assert [step[1].item() for step in steps] == rewards
    assert [step[3][0]["TimeLimit.truncated"] for step in steps] == [False, False, True, True]
    names = ("step", "length", "return", "success", "success_any_step")
    assert [[one[name] for name in names] for one in envs.finished] == [[7, 7, 28, 0, 1], [10, 3, 6, 0, 1]]
    assert not envs.step(np.zeros((1, 1)))[2]


@pytest.mark.parametrize(("buffer", "algo"), [("her", "ddpg"), ("rollout", "ppo")])
def test_a_run_counts_env_steps_and_resumes_exactly(buffer, algo):
    more = ("scene=null", "env.action_repeat=3", "env.training_episode_steps=5", "checkpoint.keep=9")
    alone, run = (trained(name, tiny("Point", buffer, algo, *more)) for name in ("alone", "run"))
    assert_logs_agree(alone)
    lengths = [int(row["length"]) for row in rows(alone, "episodes")]
    assert max(lengths) == 5 < info(alone)["last_eval"]["length"] and 0 <= info(alone)["steps"] - sum(lengths) < 10
    if buffer == "her":  # There is an update for five decisions after step 20, and not for five env steps.
        assert 6 <= int(float(rows(alone, "metrics")[-1]["train/n_updates"])) <= 9
    for checkpoint in sorted((run / "checkpoints").iterdir())[1:]:
        checkpoint.unlink()
    RunFolder(run).write_info(info(run) | {"status": "interrupted"})
    assert resume(run) == 0
    assert_same_run(run, alone)


def test_a_list_gives_each_env_its_own_limit():
    run = trained("run", tiny("Point", "rollout", "ppo", "n_envs=3", "env.training_episode_steps=[2,null]"))
    longest = [max(int(row["length"]) for row in rows(run, "episodes") if row["env"] == env) for env in "012"]
    assert longest[0] == longest[2] == 2 < longest[1]


def test_predict_holds_each_envs_action_from_that_envs_own_start():
    more = ("scene=null", "total_steps=40", "env.action_repeat=2", "pipeline.env.frame_stack={frames:2}")
    agent = graphher_cli.load(trained("run", tiny("Point", "replay", "sac", *more)))
    space, state, actions = agent.interface.env_observation_space, None, []
    space.seed(0)
    for starts in ([True, True], [False, True], [False, False], [False, False]):
        action, state = agent.predict([space.sample(), space.sample()], state, starts)
        actions.append(action)
    assert (np.diff(actions, axis=0) != 0).any(axis=-1).T.tolist() == [[False, True, False], [True, False, True]]


def test_training_alone_goes_on_past_a_success():
    more = ("env=gym", "env.id=Ending-v0", "env.train_past_success=true", "total_steps=40", "scene=null")
    run = trained("run", tiny("Point", "replay", "sac", *more))
    assert {(row["length"], row["terminated"]) for row in rows(run, "episodes")} == {("4", "1")}
    assert info(run)["last_eval"]["length"] == 2


def test_a_repeat_is_refused_with_demonstrations(capsys):
    assert train("run", tiny("Point", "her", "ddpg", "env.action_repeat=2", "demos.source=any")) == 2
    assert "env.action_repeat=1" in capsys.readouterr().err
