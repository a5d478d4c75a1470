"""What `auto` picks, and the tuning files."""

import itertools
from contextlib import closing
from importlib.resources import files
from pathlib import Path

import pytest
from gymnasium.spaces import Box

from graphher_cli.config import constructors
from graphher_cli.config.capabilities import descriptions
from graphher_cli.config.request import Request
from graphher_cli.training.inspection import OpenEnv, read_spaces

TUNED = Path(str(files("graphher_cli.conf") / "tuned"))
OPTIONS = {group: set(descriptions(group)) - {"auto"} for group in ("env", "buffer", "algo", "policy")}
POINT, DISCRETE = "env.id=toy_run_envs:Point-v0", "env.kwargs.discrete=true"
FLAT, SPRINGS = "env.id=toy_run_envs:Scripted-v0", "env.id=toy_run_envs:Springs-v0"


def settings(arguments):
    """The settings as they stand before any step in the env."""
    draft = Request.parse(arguments).draft()
    with closing(OpenEnv()) as open_env:
        plan = read_spaces(draft, open_env)
    return draft.settings(plan.facts, plan.scene.declared)


@pytest.mark.parametrize(
    ("arguments", "chosen"),
    [
        (POINT, "her ddpg mlp"),
        (f"{POINT} {DISCRETE}", "her dqn mlp"),
        (f"{POINT} algo=tqc", "her tqc mlp"),
        (f"{POINT} algo=a2c", "rollout a2c mlp"),
        (f"{POINT} buffer=replay algo=auto", "replay ddpg mlp"),
        (FLAT, "rollout ppo mlp"),
        (f"{FLAT} algo=td3", "replay td3 mlp"),
        (f"{FLAT} {DISCRETE} buffer=replay", "replay dqn mlp"),
        (SPRINGS, "her ddpg gnn"),
        (f"{SPRINGS} buffer=graph", "graph ppo gnn"),
        ("env.id=toy_run_envs:Growing-v0", "graph ppo gnn"),
        ("env=pendulum", "replay sac mlp"),
        ("env=fetch_reach buffer=graph", "graph ppo gnn"),
        ("", "her ddpg mlp"),
    ],
)
def test_what_is_left_out_follows_from_the_env(arguments, chosen):
    found = settings(arguments.split())
    assert f"{found.buffer.name} {found.algo.name} {found.policy.name}" == chosen


def test_an_id_alone_takes_nothing_from_the_default_env():
    found = settings([POINT])
    assert (found.env.name, found.env.entity_graph, found.tuning) == ("gym", None, "any/her_ddpg_mlp")


def test_the_command_line_wins_over_tuning_and_takes_numbers_as_people_write_them():
    found = settings(
        ["env=bit_flip", "algo.gamma=.5", "total_steps=1e6", "algo.buffer_size=2_000", "+env.kwargs.n_bits=4"]
    )
    assert found.tuning == "bit_flip_her_dqn_mlp"
    assert (found.algo.gamma, found.total_steps, found.algo.buffer_size) == (0.5, 1_000_000, 2000)
    assert found.env.kwargs["n_bits"] == 4


@pytest.mark.parametrize(
    "name",
    sorted(str(path.relative_to(TUNED))[:-5] for path in TUNED.rglob("*.yaml") if path.parent.name in ("tuned", "any")),
)
def test_a_tuning_file_has_a_name_that_applies_it(name):
    """Hydra skips a misnamed one without a word."""
    env, buffer, algo, policy = name.replace("any/", "gym_").rsplit("_", 3)
    choices = dict(zip(OPTIONS, (env, buffer, algo, policy), strict=True))
    assert all(choices[group] in OPTIONS[group] for group in OPTIONS)
    overrides = list(itertools.starmap("{}={}".format, choices.items()))
    if env == "gym":
        toy = {("mlp", False): [POINT], ("mlp", True): [POINT, DISCRETE], ("gnn", False): [SPRINGS]}
        overrides += toy.get((policy, algo == "dqn"), ["env.id=graphher/GraphRoute-v0"])
    found = settings(overrides)
    assert found.tuning == name
    constructors.algorithm_constructor(found.algo, found.n_envs, Box(-1, 1))
    constructors.policy_recipe(found.policy, found.algo)
    constructors.buffer_constructor(found.buffer, None)


@pytest.mark.parametrize(
    "arguments",
    [
        POINT,
        f"{POINT} algo=sac buffer.n_sampled_goal=8",
        SPRINGS,
        "env=bit_flip",
        "env=fetch_push",
    ],
)
def test_on_a_goal_env_replay_differs_from_her_only_in_the_buffer(arguments):
    her, replay = (settings([*arguments.split(), f"buffer={name}"]).as_config() for name in ("her", "replay"))
    assert replay == her | {"buffer": {"name": "replay"}, "pass_mark": None}
    assert list(replay["pipeline"]["input"]) == list(her["pipeline"]["input"])
    assert "_her_" in replay["tuning"].replace("/", "_")


def test_a_tuning_file_for_replay_wins_over_that_of_her():
    Path("mine/tuned").mkdir(parents=True)
    Path("mine/tuned/bit_flip_replay_dqn_mlp.yaml").write_text("# @package _global_\ntuning: mine\nalgo: {gamma: 0.5}")
    found = settings(["--config-dir=mine", "env=bit_flip", "buffer=replay"])
    assert (found.tuning, found.algo.gamma, list(found.pipeline.input)) == ("mine", 0.5, ["normalise"])


@pytest.mark.parametrize(
    ("arguments", "gradient_steps"),
    [
        (f"{POINT} algo.train_freq=1", 1),
        (f"{POINT} algo=tqc algo.train_freq=[2e2,step]", 200),
        (f"{POINT} algo.train_freq=[1,episode]", -1),
        (f"{POINT} algo.train_freq=1 algo.gradient_steps=50", 50),
        (f"{POINT} algo.train_freq=8 algo.gradient_steps=${{updates_per_step:0.5}}", 4),
        ("env=bit_flip", 25),
        ("env=bit_flip algo.train_freq=4", 2),
        ("env=bit_flip algo.train_freq=1", 1),
        ("env=spring_network algo.train_freq=6", 6),
    ],
)
def test_train_freq_alone_keeps_the_updates_per_step(arguments, gradient_steps):
    assert settings(arguments.split()).algo.gradient_steps == gradient_steps


ENTITIES = "entities:{point:{position:[0,1]}}"


@pytest.mark.parametrize(
    ("piece", "policy"),
    [
        (f"outer={{pieces:{{entity_graph:{{{ENTITIES}}}}}}}", "gnn"),
        (f"mine={{_target_:graphher_cli.pipelines.EntityGraph,{ENTITIES}}}", "gnn"),
        (f"mine={{_target_:graphher_cli.pipelines.EntityGraph,before:normalise,{ENTITIES}}}", "gnn"),
        ("entity_graph={piece:clip,low:-1,high:1}", "mlp"),
    ],
)
def test_the_pipelines_output_decides_the_policy_whatever_its_pieces_are_called(piece, policy):
    found = settings([POINT, f"pipeline.input.{piece}"])
    assert (found.policy.name, found.tuning) == (policy, f"any/her_ddpg_{policy}")
