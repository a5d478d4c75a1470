"""Each option's `component` tells the truth, and a user's algorithm needs none."""

import subprocess
import sys
from pathlib import Path

import pytest
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from tiny_runs import resume, same_weights, tiny, trained, weights

import graphher_cli
from graphher_cli.config import constructors, draft
from graphher_cli.config.capabilities import ALGORITHMS, POLICIES, TABLES
from graphher_cli.config.choices import SpaceFacts
from graphher_cli.config.composer import Composer
from graphher_cli.config.request import Request
from graphher_cli.errors import UsageError

MODULE = """
from graphher_cli.algorithms import TD3

class Mine(TD3):
    def __init__(self, *args, slowness: float = 1.0, tau: float = 0.005, **kwargs):
        super().__init__(*args, tau=tau / slowness, **kwargs)

class MyPolicy(TD3.policy_aliases["MultiInputPolicy"]):
    pass

class WithMyPolicy(TD3):
    policy_aliases = {"MultiInputPolicy": MyPolicy}
"""


@pytest.fixture
def my_module(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("my_algorithms.py").write_text(MODULE)
    yield
    sys.modules.pop("my_algorithms", None)


@pytest.mark.parametrize("group", TABLES)
def test_each_option_is_named_after_its_file(group):
    composer = Composer()
    assert [composer.compose([f"{group}={name}"])[group].name for name in TABLES[group]] == list(TABLES[group])


def test_a_class_that_the_name_does_not_select_is_refused():
    with pytest.raises(UsageError, match="selects another class"):
        Request.parse(["algo=td3", "algo.component.target=mine.Mine"]).draft()


def test_a_new_bundled_option_takes_the_tuning_of_the_one_that_it_extends(monkeypatch):
    Path("more/algo").mkdir(parents=True)
    Path("more/algo/new.yaml").write_text("defaults: [ddpg, _self_]\nname: new\n")
    monkeypatch.setitem(ALGORITHMS, "new", ALGORITHMS["ddpg"])
    monkeypatch.setattr(draft, "lineage", lambda _, name: [name, "ddpg"] if name == "new" else [name])
    facts = SpaceFacts("continuous", goals=True, graph=False, has_layout=False)
    new, base = (
        Request.parse(["--config-dir=more", f"algo={name}"]).draft().settings(facts).as_config()
        for name in ("new", "ddpg")
    )
    assert new == base | {"algo": base["algo"] | {"name": "new"}} and new["tuning"] == "fetch_reach_her_ddpg_mlp"


@pytest.mark.parametrize("name", ALGORITHMS)
def test_each_component_agrees_with_its_class(name):
    cls, row = constructors.algorithm_class(name), ALGORITHMS[name]
    assert issubclass(cls, OnPolicyAlgorithm) == row.on_policy
    assert all(policy.alias in cls.policy_aliases for policy in POLICIES.values())


def test_the_table_and_the_settings_import_no_torch():
    code = "import sys, graphher_cli.config.settings; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"


@pytest.mark.slow
def test_a_users_algorithm_trains_resumes_and_loads_without_its_code(my_module):
    Path("mine/algo").mkdir(parents=True)
    Path("mine/algo/mine.yaml").write_text("defaults: [td3, _self_]\nname: mine\n_target_: my_algorithms.Mine\n")
    common = [*tiny("Point", "her", "td3"), "total_steps=40"]
    tuned_for_td3 = ["algo.gamma=0.95", "algo.saturation_penalty=0.001", "algo.exploration_noise=0.2"]
    tuned_for_td3 += ["algo.random_action_share=0.2"]
    mine = trained(
        "run", [*common, "--config-dir=mine", "algo=mine", *tuned_for_td3, "algo.tau=0.5", "algo.slowness=2"]
    )
    assert same_weights(weights(mine), weights(trained("bundled", common, "algo.tau=0.25")))
    assert resume(mine, "total_steps=50") == 0
    del sys.modules["my_algorithms"]
    graphher_cli.load(mine)
    assert "my_algorithms" not in sys.modules


@pytest.mark.slow
def test_a_users_policy_class_loads_only_if_trusted(my_module):
    run = trained("run", tiny("Point", "her", "td3"), "total_steps=30", "algo._target_=my_algorithms.WithMyPolicy")
    del sys.modules["my_algorithms"]
    with pytest.raises(UsageError, match="trust_code=True"):
        graphher_cli.load(run)
    assert "my_algorithms" not in sys.modules
    assert type(graphher_cli.load(run, trust_code=True).policy).__name__ == "MyPolicy"
