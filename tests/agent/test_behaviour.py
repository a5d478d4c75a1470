"""The shares of episodes that reached, moved and lifted, and the hints that follow from them."""

import json
from types import SimpleNamespace

import gymnasium
import numpy as np
import pytest
from tiny_runs import info, rows, tiny, trained
from toy_run_envs import box

from graphher_cli.agent.behaviour import Behaviour
from graphher_cli.agent.evaluation import describe, play, summarise
from graphher_cli.cli.main import exit_status
from graphher_cli.envs.adapter import interface_for
from graphher_cli.envs.outcomes import SuccessRule
from graphher_cli.pipelines import build_pipeline
from graphher_cli.runs.diagnosis import findings

SCENE = {"columns": 3, "tolerance": 0.05, "effector": {"position": [0, 1, 2]}}
AWAY, START, GOAL, ASIDE = [0.5, 0.5, 0.5], [0, 0, 0], [0.2, 0, 0.2], [0.2, 0, 0]
# The object jumps with the first step, and then falls into place.
SETTLING = [(AWAY, [0.3, 0, 0.1]), (AWAY, [0, 0, 0.06]), (AWAY, [0, 0, 0.04]), (AWAY, START), (AWAY, START)]


class Film(gymnasium.Env):
    """Shows given positions of a hand and an object, in one array that it keeps overwriting."""

    observation_space = gymnasium.spaces.Dict(observation=box(3), achieved_goal=box(3), desired_goal=box(3))
    action_space = box(1)

    def __init__(self, frames, has_flag):
        self.frames, self.has_flag, self.shown = frames, has_flag, np.zeros((3, 3), np.float32)

    def reset(self, *, seed=None, options=None):
        self.frame = -1
        return self.step(None)[0], {}

    def step(self, action):
        self.frame += 1
        self.shown[:] = *self.frames[self.frame], GOAL
        observation = dict(zip(("observation", "achieved_goal", "desired_goal"), self.shown, strict=True))
        success = self.has_flag and self.frames[self.frame][1] == GOAL
        return observation, 0.0, False, self.frame == len(self.frames) - 1, {"is_success": success}


def watched(frames, scene=SCENE, has_flag=True):
    env, policy = Film(frames, has_flag), SimpleNamespace(pipeline=build_pipeline({}, "input"))
    agent = SimpleNamespace(interface=interface_for(env), policy=policy, predict=lambda *_, **__: (0, None))
    return summarise(play(agent, env, SuccessRule("is_success"), 2, 0, 99, behaviour=Behaviour(agent, scene)))


@pytest.mark.parametrize(
    ("then", "has_flag", "shares", "kind"),
    [
        ([], True, (0, 0, 0), "never_reaches"),
        ([(START, START)], True, (1, 0, 0), "never_moves"),
        ([(AWAY, ASIDE)], True, (1, 1, 0), "never_lifts"),  # as a door that is pushed far from its handle
        ([([0, 0, 0.1], [0, 0, 0.1])], True, (1, 1, 1), "misses_goal"),
        ([(GOAL, GOAL), (GOAL, ASIDE)], True, (1, 1, 1), "leaves_goal"),
        ([(GOAL, GOAL)], False, (1, 1, 1), "flag_stays_down"),
        ([(GOAL, GOAL)], True, (1, 1, 1), None),
    ],
)
def test_the_hint_names_the_first_link_that_fails(then, has_flag, shares, kind):
    result = watched(SETTLING + then, has_flag=has_flag)
    assert (result["reached"], result["moved"], result["lifted"]) == shares
    assert (f"moved {shares[1]:.0%}" in describe(result)) == bool(kind)
    row = {"step": 9} | {f"eval/{name}": value for name, value in result.items()}
    assert [one.kind for one in findings({"scene": SCENE}, [row])] == [kind] * bool(kind)


def test_goals_alone_tell_whether_something_moved_after_the_first_step():
    jump = [(AWAY, ASIDE), (AWAY, START), (AWAY, START)]
    assert [watched(frames, None)["moved"] for frames in (jump, [*jump, (AWAY, ASIDE)])] == [0, 1]
    assert "reached" not in watched(jump, None)


@pytest.mark.slow
def test_a_run_its_workers_and_its_stored_policy_agree_on_the_shares(capsys):
    scene = "scene={tolerance:40,effector:{position:[0,1],actions:[0,1]}}"
    pusher = "env.id=scene_envs:Pusher-v0", "env.max_episode_steps=4", "total_steps=60", "eval.episodes=12", scene
    run = trained("run", tiny("Point", "her", "ddpg", *pusher, "eval.workers=1", "algo.actor_learning_rate=1"))
    capsys.readouterr()
    assert exit_status(["eval", "run", "episodes=12", "model=latest", "env.kwargs.current=false", "--json"]) == 0
    alone = json.loads(capsys.readouterr().out)
    for name in ("reached", "moved"):
        assert 0 < alone[name] == info(run)["last_eval"][name] == float(rows(run, "metrics")[-1][f"eval/{name}"]) < 1
    assert "lifted" not in alone
