"""The configs under examples/ pass the check, where their envs are installed."""

from pathlib import Path

import pytest

from graphher_cli.cli.main import exit_status

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "module", "summary"),
    [
        ("job_shop", "job_shop_lib", "PPO, policy=gnn"),
        ("minigrid", "minigrid", "PPO, policy=cnn"),
        ("ogbench_pointmaze", "ogbench", "DDPG, policy=mlp"),
        pytest.param("pixel_reach", "gymnasium_robotics", "DDPG, policy=cnn", marks=pytest.mark.gl),
    ],
)
def test_an_example_is_ready_to_train(name, module, summary, capsys):
    pytest.importorskip(module)
    short = ["env.max_episode_steps=50", "algo.batch_size=8"]
    assert exit_status(["check", "--config-name", str(EXAMPLES / f"{name}.yaml"), *short]) == 0
    assert summary in capsys.readouterr().out
