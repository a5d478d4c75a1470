"""Advantage actor-critic (Mnih et al., 2016)."""

import stable_baselines3 as sb3

from graphher_cli.algorithms.on_policy import PipelineOnPolicy


class A2C(PipelineOnPolicy, sb3.A2C):
    """SB3's A2C with pipelines and graph policies. Its loss is the one in `stable_baselines3.A2C.train`."""

    default_log_interval = 100
