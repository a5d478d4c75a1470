"""Evaluation's scores: in order, in workers, and through wrappers."""

import json
import subprocess
import sys
from functools import partial

import gymnasium
import numpy as np
import psutil
import pytest
from stable_baselines3.common.monitor import Monitor
from tiny_runs import info, rows, tiny, trained
from toy_run_envs import Robot, Scripted

from graphher_cli.agent.behaviour import Behaviour
from graphher_cli.agent.evaluation import play
from graphher_cli.agent.saved_run import SavedRun
from graphher_cli.agent.workers import started_workers
from graphher_cli.cli.main import exit_status
from graphher_cli.envs.outcomes import SuccessRule
from graphher_cli.envs.seeding import require_stateless_wrappers
from graphher_cli.errors import UsageError


class Idle:
    def predict(self, observation, state, deterministic):
        return np.zeros(1, np.float32), None


def evaluated(capsys, *arguments):
    capsys.readouterr()
    assert exit_status(["eval", *map(str, arguments), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def test_an_env_that_deals_its_levels_in_order_sees_every_episode():
    class Levels(Scripted):
        dealt = 0

        def step(self, action):
            self.dealt += 1
            return np.zeros(1, np.float32), 0.0, True, False, {"is_success": self.dealt <= 70}

    assert [one["success"] for one in play(Idle(), Levels(), SuccessRule(), 100, 0, 9)] == [1] * 70 + [0] * 30


def test_success_on_any_step_is_in_the_log_and_in_the_json(capsys):
    run = trained("run", tiny("Scripted", "rollout", "a2c", "total_steps=20", "eval.episodes=30"))
    saved = SavedRun(run)
    lengths = [one["length"] for one in saved.play(saved.build_env(), 30)]
    at_end, on_any_step = (np.isin(lengths, winning).mean() for winning in ([1, 3, 7], [1, 3, 5, 7]))
    assert at_end < on_any_step == float(rows(run, "metrics")[-1]["eval/success_any_step"])
    for result in (info(run)["last_eval"], evaluated(capsys, run, "episodes=30")):
        assert (result["success_rate"], result["success_any_step"]) == (at_end, on_any_step)
    assert exit_status(["eval", "run", "episodes=1000000000000"]) == 2


@pytest.mark.slow
def test_a_workers_envs_share_one_pass_of_the_policy():
    saved = SavedRun(trained("run", tiny("Point", "her", "ddpg", "total_steps=40", "eval.workers=1")))
    in_order, shared = (saved.play(saved.build_env(), 30, in_workers=in_workers) for in_workers in (False, True))
    assert len({one["return"] for one in in_order}) > 2 and shared == in_order


@pytest.mark.slow
def test_workers_give_the_scores_of_one_env_and_do_not_outlive_their_use():
    history, before = "pipeline.env.frame_stack={frames:2}", psutil.Process().children()
    run = trained("run", tiny("Point", "her", "ddpg", "total_steps=40", "eval.episodes=21", "eval.workers=2", history))
    saved = SavedRun(run)
    in_order = saved.play(saved.build_env(), 21)
    assert len({one["return"] for one in in_order}) > 2
    assert info(run)["last_eval"]["return"] == np.mean([one["return"] for one in in_order])
    with started_workers(saved.settings, saved.rule, 21) as workers:
        assert len(workers) == 2
        play_in = partial(
            play, saved.agent, saved.build_env(), saved.rule, 21, 0, 9, behaviour=Behaviour(saved.agent, None)
        )
        assert play_in(workers=workers, stop=iter([False] * 5 + [True]).__next__) == []
        assert play_in(workers=workers) == play_in(workers=workers[:1]) == in_order
    assert psutil.Process().children() == before


def test_workers_start_without_torch():
    code = "import sys, graphher_cli.agent.workers; assert not {'torch', 'hydra'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


class MovingMean(gymnasium.ObservationWrapper):
    mean = 0.0

    def observation(self, observation):
        self.mean += 0.01 * (observation - self.mean)
        return observation - self.mean


class VisitBonus(gymnasium.RewardWrapper):
    visits = 0

    def reward(self, reward):
        self.visits += 1
        return reward + 1 / self.visits


class Biased(gymnasium.ObservationWrapper):
    """It has state, but draws it anew from the global generator, or from one of its own."""

    def __init__(self, env, own=False):
        super().__init__(env)
        self.random = np.random.default_rng() if own else None

    def observation(self, observation):
        self.bias = (self.random or np.random).normal()
        return observation + self.bias


class Jittered(gymnasium.ObservationWrapper):
    """It draws from its space's generator, or from a new one each time."""

    def __init__(self, env, from_space):
        super().__init__(env)
        self.noise = gymnasium.spaces.Box(0, 1, (1,)) if from_space else None

    def observation(self, observation):
        self.last = self.noise.sample() if self.noise else np.random.default_rng().normal()
        return observation + self.last


@pytest.mark.parametrize("from_space", [True, False])
def test_noise_from_any_generator_is_no_memory(from_space):
    check_wrappers(env := Jittered(Robot("seeded"), from_space))
    with pytest.raises(UsageError, match="wrapper VisitBonus "):
        check_wrappers(Jittered(VisitBonus(env.env), from_space))


def check_wrappers(env):
    require_stateless_wrappers(env, lambda: (env.reset(seed=0), env.step(np.ones(1, np.float32))))


@pytest.mark.parametrize(
    ("wrapper", "start"),
    [
        (gymnasium.wrappers.NormalizeObservation, "anywhere"),
        (gymnasium.wrappers.NormalizeReward, "seeded"),
        (MovingMean, "seeded"),
        (VisitBonus, "seeded"),
    ],
)
def test_a_wrapper_that_remembers_earlier_episodes_is_refused_by_name(wrapper, start):
    with pytest.raises(UsageError, match=f"wrapper {wrapper.__name__} "):
        check_wrappers(gymnasium.wrappers.FrameStackObservation(wrapper(Robot(start)), 2))


@pytest.mark.parametrize("start", ["seeded", "anywhere"])
def test_noise_frame_stacks_and_monitors_are_taken_and_left_as_they_were(start):
    env = gymnasium.wrappers.FrameStackObservation(Biased(Biased(Robot(start), own=True)), 2)
    check_wrappers(Monitor(env))
    assert not {"reset", "step"} & {*vars(env), *vars(env.unwrapped)}
