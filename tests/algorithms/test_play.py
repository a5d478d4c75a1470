"""Guided play: its search, who plays an episode, its bounds, and what a policy learns from it."""

import gymnasium
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scene_envs import Servo, inspected
from tiny_runs import rows, trained

from graphher_cli.algorithms.play import Play, Player, Record
from graphher_cli.algorithms.play_search import Result, Search
from graphher_cli.cli.main import exit_status
from graphher_cli.envs.factory import make_env
from graphher_cli.scenes.controller import GRASP, PUSH, STRIKE, Controller, Parameters

SMALL = ("policy.net_arch=[8]", "algo.learning_starts=50", "algo.batch_size=8", "algo.gradient_steps=2")
SERVO = ("env=gym", "env.id=scene_envs:Servo-v0")
FLAT = Play([0, 1], [0, 1], stride=30, tolerance=40)


def column(run, name):
    return [float(row[name]) for row in rows(run, "metrics") if row.get(name)]


def played(env, player, episodes):
    """Whether each episode of a goal env ended in success."""
    outcomes = []
    for seed in range(episodes):
        (observation, _), ended = env.reset(seed=seed), False
        while not ended:
            action = np.zeros((1, *env.action_space.shape))
            is_last = player.steer({key: value[None] for key, value in observation.items()}, action)
            observation, reward, _, truncated, info = env.step(action[0].clip(-1, 1))
            ended = truncated or bool(is_last)
            player.observe({}, np.array([reward]), np.array([ended]), [info])
        outcomes.append(bool(info["is_success"]))
    return outcomes


def test_the_search_finds_how_to_push_a_disc_that_the_first_guesses_miss():
    np.random.seed(0)
    outcomes = played(make_env("scene_envs:Bulldozer-v0"), Player(Play([0, 1], [0, 1], 30, 20, share=1)), 150)
    assert np.mean(outcomes[:10]) < 0.3 < np.mean(outcomes[-30:])


def test_the_search_prefers_a_way_that_works_often_to_a_lucky_trial():
    search, steady = Search(), GRASP._replace(contact_x=3)
    for ways, successes in ((GRASP, [1, 0, 0, 0, 0]), (steady, [1, 1, 0, 1, 1])):
        for success in successes:
            search.tell(ways, Result(success, False, success, success, success - 1))
    assert search.best().contact_x == pytest.approx(3, abs=0.01)


@pytest.mark.parametrize(("succeeds", "hand"), [(False, "fingers"), (True, "fingers"), (False, "flat")])
def test_pushes_that_arrive_in_vain_make_the_search_try_lifts_where_one_held(succeeds, hand):
    np.random.seed(0)
    search = Search()
    search.tell(GRASP._replace(contact_y=-4), Result(0.2, True, False, False, -1))
    for _ in range(20):
        search.tell(PUSH, Result(1.0, False, succeeds, succeeds, succeeds - 1))
    lifts = [ways.contact_y < -3 and ways.arc > 1 for ways in (search.ask(hand) for _ in range(200))]
    assert (np.mean(lifts) > 0.25) == (hand == "fingers" and not succeeds)


def test_play_gives_way_as_the_policy_catches_up():
    def share(played, own):
        return Record(episodes=20, played=[True] * played, own=[True] * own).share(FLAT)

    assert Record().share(FLAT) == 1
    assert share(8, 0) > share(8, 5) > share(4, 5) > share(8, 10) == 0


@given(st.floats(-1, 1), st.floats(0, 100), st.booleans())
def test_no_action_leads_out_of_the_bounds(action, position, is_reversed):
    play = Play([0, 1], [1, 0], 30, 40, reversed_actions=(1,) * is_reversed, low=[0, 0], high=[100, 100])
    actions, place = np.array([0, action]), np.array([position, 50])
    play.confine(actions, place, place)
    sense = -1 if is_reversed else 1
    assert position + 30 * sense * actions[1] == pytest.approx(np.clip(position + 30 * sense * action, 0, 100))


class Watched(Servo):
    places = []  # noqa: RUF012

    def step(self, action):
        result = super().step(action)
        self.places.append(self.finger)
        return result


gymnasium.register("Watched-v0", Watched, max_episode_steps=100)


def test_training_keeps_a_lagging_arm_within_the_bounds():
    arguments = ("env=gym", "env.id=Watched-v0", "env.kwargs={stride:10,lag:1}", "total_steps=700", "eval.episodes=0")
    scene = "scene={effector:{position:[0,1],actions:[0,1]},play:{episodes:5,%s}}"
    reached = []
    for name, bounds in (("free", "noise:0.1"), ("bounded", "low:[400,400],high:[600,600]")):
        Watched.places.clear()
        trained(name, (*arguments, scene % bounds), *SMALL)
        reached.append(np.abs(np.array(Watched.places) - 500).max())
    assert reached[1] < 105 < 150 < reached[0]


def test_bounds_that_make_no_box_are_refused(capfd):
    assert exit_status(["check", *SERVO, "scene={play:{low:[5,5],high:[0,9]}}"]) == 2
    assert "the lower ones in low" in capfd.readouterr().err


def test_without_play_the_relay_explores():
    playing, plain = (inspected(*SERVO, *more)[0].as_config() for more in ((), ("scene.play=false",)))
    assert playing["algo"]["play"]["stride"] == pytest.approx(30, rel=0.1)
    assert playing["buffer"]["relay"]["guide_share"] == 0
    assert "play" not in plain["algo"] and "guide_share" not in plain["buffer"]["relay"]


@pytest.mark.slow
def test_a_policy_learns_to_open_a_faucet_from_the_flag_alone():
    task = ("env=metaworld", "env.kwargs.task=faucet-open", "total_steps=4000", "eval.episodes=5")
    run = trained("run", task, "log.every=2000")
    assert column(run, "eval/success_any_step")[-1] >= 0.6
    assert column(run, "play/share")[0] > column(run, "play/share")[-1]


@pytest.mark.slow
def test_play_builds_towers_turn_by_turn_and_their_steps_are_imitated():
    task = ("env=fetch_stack", "env.kwargs.n_objects=4", "n_envs=1", "total_steps=1500", "eval.episodes=0")
    run = trained("run", task, "scene.play.share=1", "log.every=1500", *SMALL)
    built = [int(row["length"]) for row in rows(run, "episodes") if row["success"] == "1"]
    assert len(built) >= 4 and max(built) < 200  # The env's own limit would leave the hand idle.
    assert column(run, "train/cloned_share")[-1] > 0.2


def test_a_square_hand_aims_a_puck_only_with_its_corner():
    pytest.importorskip("panda_gym")

    def hits(parameters):
        count = 0
        for seed in range(12):
            (observation, _), controller, ended = env.reset(seed=seed), Controller(parameters, 0.425), False
            while not (ended or controller.done):
                places = observation["observation"][:3], observation["achieved_goal"], observation["desired_goal"]
                observation, _, hit, late, _ = env.step(controller(*np.divide(places, 0.046))[0])
                count, ended = count + hit, hit or late
        return count

    with make_env("panda_gym:PandaSlide-v3") as env:
        assert hits(STRIKE) >= 7 > 5 >= hits(STRIKE._replace(corner=1e-6))


@pytest.mark.parametrize("hand", ["fingers", "fist"])
def test_only_a_hand_without_fingers_tries_its_corner(hand):
    search = Search()
    for _ in range(20):
        search.tell(search.ask(hand), Result(1.0, False, True, True, 0))
    assert any(Parameters(*trial).corner for trial in search.parameters) == (hand == "fist")
