"""Scenes as users meet them: in `check`, in configs, and in the runs that keep them."""

import contextlib
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
import yaml
from gymnasium import spaces
from scene_envs import Disguised, Jointed, Pusher, inspected
from tiny_runs import assert_same_run, info, resume, same_weights, trained, weights

import graphher_cli
from graphher_cli.buffers import EpisodeReplayBuffer
from graphher_cli.cli.main import exit_status
from graphher_cli.config.settings import Settings
from graphher_cli.envs.factory import make_env
from graphher_cli.errors import UsageError
from graphher_cli.finder.limits import STARTS
from graphher_cli.finder.steps import Trials
from graphher_cli.pipelines import Call, build_pipeline
from graphher_cli.reports.grouping import group_runs
from graphher_cli.reports.reading import read_runs
from graphher_cli.runs.folder import RunFolder
from graphher_cli.scenes.claims import split_found
from graphher_cli.training.checks import check

PUSHER = ("env=gym", "env.id=scene_envs:Pusher-v0", "buffer=her")
DISGUISED = ("env=gym", "env.id=scene_envs:Disguised-v0", "env.kwargs.inner=scene_envs:Pusher-v0", "buffer=her")
SMALL = ("policy.net_arch=[8]", "algo.learning_starts=50", "algo.batch_size=8", "algo.gradient_steps=2")
SHORT = (*SMALL, "total_steps=100", "eval.episodes=1", "eval.every=100", "log.every=50")
TRUE = "tolerance:40,effector:{position:[0,1],actions:[0,1]}"


def settings(*overrides):
    return inspected(*overrides)[0]


def test_check_says_what_it_found_and_prints_yaml_that_gives_the_same_settings(capfd):
    assert exit_status(["check", *DISGUISED]) == 0
    words, _, text = capfd.readouterr().out.partition("\nscene:")
    for part in ("found in", "position in achieved_goal only", "dropped as noise", "a relay", "a mirror in x"):
        assert part in words
    declared = yaml.safe_load(f"scene:{text}")
    assert declared["scene"]["tolerance"] == 40
    Path("mine.yaml").write_text(yaml.safe_dump(declared))
    again = settings("--config-name", "mine.yaml", *DISGUISED)
    assert again.scene == declared["scene"]
    assert again.pipeline.model_dump() == settings(*DISGUISED).pipeline.model_dump()


@pytest.mark.slow
def test_a_run_keeps_its_scene_and_is_never_probed_again(monkeypatch):
    whole = trained("whole", DISGUISED, *SHORT, "total_steps=200")
    resumed, repeated = (trained(name, DISGUISED, *SHORT) for name in ("resumed", "repeated"))
    assert info(whole)["scene_steps"] == yaml.safe_load((whole / "config.yaml").read_text())["scene"]["found_in"] > 0
    monkeypatch.setattr(Trials, "run", lambda *_: pytest.fail("it probed"))
    assert resume(resumed, "total_steps=200") == 0
    trained(repeated, DISGUISED, *SHORT, "total_steps=200")
    assert_same_run(resumed, whole)
    assert_same_run(repeated, whole)
    observation, _ = Disguised(Pusher()).reset(seed=0)
    assert graphher_cli.load(whole).predict(observation, deterministic=True)[0].shape == (2,)


@pytest.mark.parametrize(("kwargs", "repeat"), [("{stride:6,lag:4}", 4), ("{stride:900}", 1)])
def test_the_trials_are_in_the_buffer_as_the_policy_would_have_played_them(kwargs, repeat):
    run = trained("run", ("env=gym", "env.id=scene_envs:Servo-v0", f"env.kwargs={kwargs}"), *SHORT, "checkpoint.keep=2")
    first = RunFolder(run)
    max(run.glob("checkpoints/*")).unlink()
    with check(Settings.checked(first.read_config()), resuming=True) as checked:
        interface, env = checked.task.interface, checked.task.env
        buffer = EpisodeReplayBuffer(1000, interface.observation_space, interface.action_space, device="cpu")
    buffer.store.set_state(first.load_checkpoint(print)["model"]["buffer"]["store"])
    assert len(buffer.store) * repeat == info(run)["scene_steps"] - STARTS * (repeat > 1)  # Those take a single step.
    batch = buffer.sample(50)
    moved = (batch.next_observations["observation"] - batch.observations["observation"])[:, :2].numpy()
    if repeat == 1:
        assert moved == pytest.approx(
            env.unwrapped.STRIDE * interface.to_env(np.ones(2)) * batch.actions.numpy(), abs=0.01
        )


def test_under_joint_control_the_policy_acts_along_the_axes_and_the_scene_can_be_declared():
    jointed = ("env=gym", "env.id=scene_envs:Jointed-v0", "buffer=her")
    run = trained("run", jointed, *SHORT)
    config, env = RunFolder(run).read_config(), Jointed()
    assert config["algo"]["play"]["actions"] == [0, 1] and config["scene"]["anywhere"]
    assert graphher_cli.load(run).predict(env.reset(seed=0)[0])[0].shape == (3,)
    with check(Settings.checked(config), resuming=True) as checked:
        env.step(checked.task.interface.to_env(np.array([0, 1], np.float32)))
    assert env.finger - 500 == pytest.approx([0, config["scene"]["effector"]["stride"]], abs=1)
    assert settings(*jointed, "init_from=run").scene["mixing"] == config["scene"]["mixing"]
    with pytest.raises(UsageError, match="needs 3 values"):
        settings(*jointed, "scene={effector:{position:[0,1]},mixing:[[1,0],[0,1]]}")


def test_a_partly_declared_scene_is_completed_and_keeps_what_was_declared():
    servo = ("env=gym", "env.id=scene_envs:Servo-v0", "buffer=her")
    named = settings(*servo, "scene={effector:{position:[0,1]},ignore:[2,3]}").scene
    assert named["effector"] == {"position": [0, 1], "actions": [0, 1], "stride": 30}
    assert (named["previous"], named["ignore"], "points" in named) == ({4: 0, 5: 1}, [2, 3], False)
    assert "effector.stride" in named["found"] and "effector.position" not in named["found"]
    adjusted = settings(*PUSHER, "scene.play=false", "scene.mirrors.x=null")
    assert adjusted.scene["mirrors"] == {"x": None, "y": 500} and not adjusted.algo.options().get("play")
    assert split_found(adjusted.scene)[0] == {"play": False, "mirrors": {"x": None}}


def test_a_true_declaration_stands_even_if_the_object_never_moves():
    stuck = ("env=gym", "env.id=scene_envs:Servo-v0", "env.kwargs.stuck=true", "buffer=her")
    assert settings(*stuck, f"scene={{{TRUE}}}").scene["effector"]["stride"] == 30


def test_with_nothing_found_the_run_is_as_without(capfd):
    reach = ("env=gym", "env.id=FetchReach-v4", "buffer=her", *SHORT)
    assert same_weights(weights(trained("auto", reach)), weights(trained("off", reach, "scene=null")))
    assert "none in 56 steps: the actions move the achieved goal" in capfd.readouterr().err


@pytest.mark.parametrize("scene", ["auto", "null"])
def test_init_from_takes_the_scene_that_the_weights_were_trained_on(scene):
    first = trained("first", PUSHER, *SHORT, f"scene={scene}")
    assert settings(*PUSHER, "init_from=first").pipeline.input == RunFolder(first).read_config()["pipeline"]["input"]


def test_a_report_counts_the_steps_that_found_the_scene_and_groups_runs_by_their_command():
    runs = [trained(f"runs/{seed}", PUSHER, *SHORT, f"seed={seed}") for seed in range(2)]
    config = runs[1] / "config.yaml"  # as if a real robot's trials had put the mirror elsewhere
    config.write_text(config.read_text().replace("500.0", "501.0"))
    trained("runs/off", PUSHER, *SHORT, "scene=null")
    (groups,) = group_runs(read_runs([Path("runs")])).values()
    found_in = info(runs[0])["scene_steps"]
    steps = {group.label: [run.metrics["step"][-1] for run in group.runs] for group in groups}
    assert steps == {"scene=auto": [100 + found_in] * 2, "scene=null": [100]}


def test_a_column_without_a_role_reaches_the_networks():
    agent = graphher_cli.load(trained("run", PUSHER, *SHORT, "env.kwargs.current=true"))
    observation, _ = Pusher(current=True).reset(seed=0)
    other = observation | {"observation": observation["observation"] + [0, 0, 3]}
    assert not np.allclose(*(agent.predict(o, deterministic=True)[0] for o in (observation, other)))


@pytest.mark.parametrize("seed", range(4))
def test_the_frame_turns_actions_as_it_turns_the_table(seed):
    """Whatever the actions' order and sense, one network action moves the finger the same way relative to the disc."""
    env = Disguised(Pusher(), seed, noise=0, rescale=False)
    options = (f"env.kwargs.seed={seed}", "env.kwargs.noise=0", "env.kwargs.rescale=false")
    pipelines = settings(*DISGUISED, *options).pipeline
    pieces = [build_pipeline(pipelines.env, "env"), build_pipeline(pipelines.input, "input")]
    pieces[1].output_space(pieces[0].output_space(env.observation_space))
    bearings = []
    for episode in range(5):
        call, (observation, _) = Call(), env.reset(seed=episode)
        pieces[1].forward(pieces[0].forward({k: torch.tensor(v)[None].float() for k, v in observation.items()}), call)
        finger, disc = (complex(*point) for point in (env.unwrapped.finger, env.unwrapped.disc))
        env.step(pieces[1].action_from_network(torch.tensor([[0.3, 0.4]]), call)[0].numpy())
        bearings.append(np.angle((complex(*env.unwrapped.finger) - finger) / (disc - finger)))
    assert np.ptp(bearings) < 1e-3


def test_a_found_scene_gives_the_graph_policy_its_graph():
    run = trained("run", PUSHER, *SHORT[1:], "policy=gnn", "policy.width=8")
    assert "entity_graph" in graphher_cli.load(run).policy.pipeline.names


def test_hindsight_goals_are_held_only_where_staying_at_the_goal_pays_nothing(monkeypatch):
    assert settings(*PUSHER).buffer.options()["ends_on_success"] is False
    reward = Pusher.compute_reward
    monkeypatch.setattr(Pusher, "compute_reward", lambda *arguments: reward(*arguments) + 1)
    paying = settings(*PUSHER)
    assert paying.scene
    assert "ends_on_success" not in paying.buffer.options()


@pytest.mark.parametrize(
    ("algo", "policy", "tuning"), [("ddpg", "gnn", "ddpg_gnn"), ("td3", "mlp", "td3_mlp"), ("sac", "mlp", "any")]
)
def test_a_scene_brings_its_tuning_for_every_algorithm(algo, policy, tuning):
    chosen = settings(*PUSHER, f"algo={algo}", f"policy={policy}")
    assert (chosen.tuning, chosen.buffer.priority_share) == (f"scene/{tuning}", 0.5)


def test_a_piece_that_keeps_the_columns_goes_beside_a_found_scene():
    assert settings(*PUSHER, "pipeline.input.clip={}").scene["found_in"]


def test_with_scene_null_hand_written_settings_are_not_probed_either(monkeypatch):
    monkeypatch.setattr(Trials, "run", lambda *_: pytest.fail("it probed"))
    assert settings(*PUSHER, "scene=null", MIRROR % (0, [0], [0])).pipeline.learner["mirror"]["centre"] == 0


def test_replay_has_the_same_scene_less_hindsight():
    her, replay = settings(*PUSHER), settings(*PUSHER, "buffer=replay")
    assert (replay.pipeline, replay.algo, replay.scene) == (her.pipeline, her.algo, her.scene)
    assert "relay" in her.buffer.options()
    assert "relay" not in replay.buffer.options()


def test_a_scene_works_without_its_frame():
    off = ("pipeline.input.frame=null", "pipeline.input.gripper_yaw=null", "pipeline.input.select.drop=[]")
    assert "withheld_heading" not in graphher_cli.load(trained("run", PUSHER, *SHORT, *off)).policy.pipeline.names


def test_the_users_keys_win_over_what_follows_from_the_scene():
    changes = ("buffer.relay.share=0.1", "pipeline.learner.mirror_x=null", "pipeline.input.near_goal.scale=7")
    chosen = settings(*PUSHER, *changes, "algo.action_penalty=0", "buffer.priority_cap=null")
    derived = {"effector": [0, 1], "radius": 24, "guide_distance": 40, "guide_share": 0, "grip_share": 0}
    assert chosen.buffer.options()["relay"] == derived | {"share": 0.1}
    assert [name for name, piece in chosen.pipeline.learner.items() if piece] == ["mirror_y"]
    assert chosen.pipeline.input["near_goal"]["scale"] == 7
    assert (chosen.algo.action_penalty, chosen.buffer.priority_cap) == (0, None)


@pytest.mark.parametrize("off", ["scene=null", "experiment=plain_her", "pipeline.input.select={drop:[observation]}"])
def test_no_scene_is_looked_for_when_it_is_off_or_the_config_picks_its_own_columns(off, monkeypatch):
    monkeypatch.setattr(Trials, "run", lambda *_: pytest.fail("it probed"))
    assert settings(*PUSHER, off).scene is None


@pytest.mark.parametrize(
    ("scene", "message"),
    [
        ("tolerance:40,effector:{position:[1,0]}", "scene.effector.position does not hold"),
        ("tolerance:40,effector:{position:[0,2]}", "scene.effector.position does not hold: column 2"),
        ("tolerance:40,effector:{position:[0,1],actions:[1,0]}", r"scene.effector.actions .* \[0, 1\] move it"),
        (TRUE.replace("40", "0.04"), "scene.tolerance does not hold: .* 40"),
        (TRUE + ",mirrors:{x:0}", "scene.mirrors.x does not hold"),
        (TRUE + ",object:{yaw:1}", "Column 1 stands twice"),
        (TRUE + ",object:{yaw:3}", "scene.object.yaw names index 3 of 3"),
        (TRUE + ",object:{position:[2]}", "scene.object.position has 1 entries"),
        (TRUE + ",object:{jaw:2}", "Did you mean 'yaw'"),
        (TRUE + ",keys:[state]", "scene.keys names 'state'"),
        ("play:{low:[0,0,0]}", "need 2 values each"),
        (TRUE + ",play:{low:[0,0],high:[1]}", "need 2 values each"),
        ("tolerence:40", "Did you mean 'tolerance'"),
    ],
)
def test_a_declared_scene_that_is_wrong_is_refused_by_name(scene, message):
    with pytest.raises(UsageError, match=message):
        settings(*PUSHER, "env.kwargs.current=true", f"scene={{{scene}}}")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "key"),
    [
        ("scene.object.velocity=[15,14,16]", "object.velocity"),
        ("scene.object.offset=[7,6,8]", "object.offset"),
        ("scene.anywhere=true", "anywhere"),
    ],
)
def test_a_wrong_change_to_a_presets_scene_is_refused(change, key):
    with pytest.raises(UsageError, match=f"scene.{key} does not hold"):
        settings("env=fetch_slide", "buffer=her", change)


MIRROR = (
    "pipeline.learner.mirror="
    "{centre:%s,positions:{observation:[0],achieved_goal:[0],desired_goal:%s},negate:{action:%s}}"
)
FRAME = "pipeline.input.frame={key:relative_goal,heading:[0,1],vectors:{relative_goal:[[0,1]]%s}}"


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        (MIRROR % (500, [0], [0]), None),
        (MIRROR % (0, [0], [0]), "mirror is no symmetry of this env: it moves"),
        (MIRROR % (500, [], [0]), "distance between the two goals"),
        (MIRROR % (500, [0], [1]), "does not change as it does in real ones"),
        ("buffer.relay={effector:[0,1]}", None),
        ("buffer.relay={effector:[1,0]}", r"buffer.relay.effector is not the effector's position.* \[0, 1\] is"),
        (FRAME % ",action:[[0,1]]", None),
        (FRAME % "", r"frame turns the observation but not the actions \[0, 1\]"),
    ],
)
def test_hand_written_settings_are_refused_if_and_only_if_they_are_wrong(setting, message):
    with pytest.raises(UsageError, match=message) if message else contextlib.nullcontext():
        assert settings(*PUSHER, setting).scene is None


def test_a_large_effector_is_not_refused_the_right_relay():
    bulldozer = ("env=gym", "env.id=scene_envs:Bulldozer-v0", "buffer=her")
    assert settings(*bulldozer, "buffer.relay={effector:[0,1]}").scene is None
    with pytest.raises(UsageError, match="not the effector's position"):
        settings(*bulldozer, "buffer.relay={effector:[1,0]}")


@pytest.mark.slow
@pytest.mark.parametrize("preset", ["parking", "fetch_slide", pytest.param("panda_slide", marks=pytest.mark.pybullet)])
def test_the_presets_own_mirrors_and_frames_pass(preset):
    assert "frame" in settings(f"env={preset}", "buffer=her").pipeline.input


class Seventeen(Pusher):
    def __init__(self):
        super().__init__()
        goals = dict.fromkeys(("achieved_goal", "desired_goal"), spaces.Box(0, 1, (34,), np.float64))
        self.observation_space = spaces.Dict({**self.observation_space, **goals})

    def _observation(self):
        return super()._observation() | {"achieved_goal": np.zeros(34), "desired_goal": np.ones(34)}


gymnasium.register("Seventeen-v0", Seventeen)


@pytest.mark.parametrize(
    ("overrides", "reason"),
    [
        ("env.id=Seventeen-v0", "size 34 is not the positions of 1 to 16 objects"),
        ("env.id=FrankaKitchen-v1", "size 17 is not"),
        ("env=hand_reach", "in 32 steps: the goal's values are not the positions of objects"),
        ("env=bit_flip", "continuous actions"),
        ("env=pendulum", "achieved_goal"),
        ("env=cartpole", "PPO"),
        ("env.id=scene_envs:Pusher-v0 scene=null", "scene=null"),
    ],
)
def test_without_a_scene_there_is_a_reason(overrides, reason):
    _, search = inspected(*overrides.split())
    assert search.scene is None and reason in search.note


@pytest.mark.slow
def test_the_pusher_is_learnt_in_disguise():
    env = make_env("scene_envs:Disguised-v0", {"inner": "scene_envs:Pusher-v0"})
    assert env.observation_space["observation"].shape == (8,)
    run = trained("run", DISGUISED, "policy.net_arch=[64,64]", "total_steps=3000", "eval.episodes=30")
    assert info(run)["last_eval"]["success_rate"] >= 0.7


def test_a_run_on_a_completed_scene_is_extended_by_its_command_more_than_once():
    for steps in (60, 80, 100):
        run = trained("run", PUSHER, f"scene={{{TRUE}}}", *SHORT, f"total_steps={steps}")
    assert "way" in RunFolder(run).read_config()["scene"]["found"]
