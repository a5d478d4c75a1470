"""Pickles of pipelines and policies, and the zips of the first release."""

import io
import pickle
import pickletools

import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common import save_util
from toy_part_envs import Encoder

from graphher_cli.algorithms import PPO
from graphher_cli.pipelines import Call, EntityGraph, Normalise, Pipeline, RescaleAction


def test_a_pickled_pipeline_keeps_its_statistics_and_names_no_inner_class():
    pieces = [EntityGraph({"a": {"position": [0]}, "b": {"position": [1]}}), Pipeline([Normalise(clip=0.5)])]
    pipeline, batch = Pipeline(pieces, spaces.Box(-9, 9, (2,))), {"observation": 3 * torch.randn(9, 2)}
    expected, data = pipeline(batch, Call(learning=True)), pickle.dumps(pipeline)
    torch.testing.assert_close(pickle.loads(data)(batch), expected)
    assert not {"RunningMoments", "GraphLayout"} & {name for _, name, _ in pickletools.genops(data)}


def test_a_pickled_action_pipeline_keeps_its_range():
    pipeline = Pipeline([RescaleAction()])
    pipeline.output_space(pipeline.input_space(spaces.Dict(action=spaces.Box(0, 10, (1,)))))
    assert pickle.loads(pickle.dumps(pipeline))({"action": torch.zeros(1, 1)})["action"].item() == 5


@pytest.mark.parametrize("env", ["Pendulum-v1", "CartPole-v1"])
def test_a_zip_of_the_first_release_goes_on_without_the_extractor_that_it_never_called(env):
    size = {"Pendulum-v1": 3, "CartPole-v1": 4}[env]
    extractor = {"features_extractor_class": Encoder, "features_extractor_kwargs": {"size": size}}
    model = PPO("MlpPolicy", env, n_steps=8, batch_size=8, n_epochs=1, policy_kwargs=extractor)
    model.save(new := io.BytesIO())
    data, params, variables = save_util.load_from_zip_file(new)
    del data["format_version"], data["policy_kwargs"]["network"]
    save_util.save_to_zip_file(old := io.BytesIO(), data, params, variables)
    loaded, observation = PPO.load(old, model.env), torch.ones(1, size)
    expected = model.policy.value_net(model.policy.mlp_extractor.forward_critic(observation))
    assert loaded.policy.predict_values(observation) == expected != model.policy.predict_values(observation)
    assert loaded.learn(8)._n_updates == 1
