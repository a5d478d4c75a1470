"""What SB3's callbacks, stock or a user's own, rely on."""

import json
import zipfile
from pathlib import Path

import numpy as np
import pytest
from stable_baselines3.common.callbacks import BaseCallback
from tiny_runs import FAULTY, assert_same_run, info, resume, rows, tiny, train, trained

from graphher_cli.algorithms import DDPG

STOCK = "stable_baselines3.common.callbacks"
SEEN = {}


class Returns(BaseCallback):
    def _on_training_start(self):
        SEEN["infos"] = []

    def _on_step(self):
        SEEN["infos"] += [one["episode"]["r"] for one in self.locals["infos"] if "episode" in one]
        return True

    def _on_training_end(self):
        SEEN["buffer"] = [(one["r"], one["l"]) for one in self.model.ep_info_buffer]
        self.logger.record("mine/ended", 1)


class PayRise(BaseCallback):
    def _on_step(self):
        if self.num_timesteps in (4, 18):
            self.training_env.set_options([{"pay": self.num_timesteps}, {}])
        return True


def callbacks(*specs):
    return "callbacks=[" + ",".join(f"{{_target_:{spec}}}" for spec in specs) + "]"


@pytest.mark.parametrize(("buffer", "algo"), [("rollout", "a2c"), ("replay", "dqn")])
def test_episodes_reach_the_infos_and_a_window_that_survives_resuming(buffer, algo):
    run = trained("run", tiny("Scripted", buffer, algo, "total_steps=40", callbacks(f"{__name__}.Returns")))
    assert SEEN["infos"] == [float(row["return"]) for row in rows(run, "episodes")]
    assert rows(run, "metrics")[-1]["mine/ended"] == "1.0"
    assert resume(run, "total_steps=60") == 0
    assert SEEN["buffer"] == [(float(row["return"]), int(row["length"])) for row in rows(run, "episodes")]


def test_options_go_to_each_envs_next_reset_and_are_resumed(monkeypatch):
    overrides = tiny("Paid", "replay", "td3", "total_steps=60", FAULTY, callbacks(f"{__name__}.PayRise"))
    whole = trained("whole", overrides)
    returns = [[float(row["return"]) / 7 for row in rows(whole, "episodes") if row["env"] == env] for env in "01"]
    assert returns == [[1, 4, 18, 1], [1, 1, 1, 1]]
    with monkeypatch.context() as patch:
        patch.setenv("TOY_FAULT", "SIGTERM:10")  # One set of options is then in use, and one is waiting.
        assert train("run", overrides) == 143
    assert resume("run") == 0
    assert_same_run("run", whole)


def test_a_callbacks_counts_go_on_after_a_signal(monkeypatch):
    stopper = callbacks(f"{STOCK}.StopTrainingOnMaxEpisodes,max_episodes:4", f"{STOCK}.LogEveryNTimesteps,n_steps:26")
    overrides = tiny("Paid", "rollout", "a2c", FAULTY, stopper, "log.every=20")
    with monkeypatch.context() as patch:
        patch.setenv("TOY_FAULT", "SIGTERM:16")
        assert train("run", overrides) == 143
    assert resume("run") == 0
    assert info("run")["steps"] == 60  # The rollout in which each env ends its fourth episode.
    assert [row["time/total_timesteps"] for row in rows("run", "metrics")] == ["", "26.0", "52.0"]


def test_stock_callbacks_log_stop_and_evaluate_as_the_run_does():
    evaluating = "eval_env:{_target_:gymnasium.make,id:'toy_run_envs:Sampled-v0'},eval_freq:20,n_eval_episodes:2"
    specs = ("LogEveryNTimesteps,n_steps:20", "StopTrainingOnMaxEpisodes,max_episodes:5", f"EvalCallback,{evaluating}")
    overrides = tiny("Sampled", "rollout", "ppo", callbacks(*(f"{STOCK}.{spec}" for spec in specs)))
    # The env checks its actions, and the policy takes stacked frames: the callback's env needs both pipelines.
    run = trained("run", overrides, "pipeline.env.frame_stack={frames:2}")
    assert info(run)["status"] == "finished" and info(run)["steps"] < 120
    logged = {key for row in rows(run, "metrics") for key, value in row.items() if value}
    assert logged >= {"rollout/ep_rew_mean", "eval/mean_reward"}


@pytest.mark.slow
def test_zips_and_buffers_hold_no_env_with_workers_and_hindsight():
    saver = f"{STOCK}.CheckpointCallback,save_freq:30,save_path:zips,save_replay_buffer:true"
    trained("run", tiny("Point", "her", "ddpg", "n_envs=1", "total_steps=30", "workers=true", callbacks(saver)))
    with zipfile.ZipFile("zips/rl_model_30_steps.zip") as archive:
        assert "env" not in json.loads(archive.read("data"))["replay_buffer_kwargs"]
    assert b"toy_run_envs" not in Path("zips/rl_model_replay_buffer_30_steps.pkl").read_bytes()
    observation = dict.fromkeys(("observation", "achieved_goal", "desired_goal"), np.zeros(2))
    assert DDPG.load("zips/rl_model_30_steps.zip").predict(observation)[0].shape == (2,)
