"""Deep deterministic policy gradient (Lillicrap et al., 2016)."""

from typing import Any

import stable_baselines3 as sb3
from pydantic import PositiveInt

from graphher_cli.algorithms.td3 import TD3


class DDPG(TD3, sb3.DDPG):  # type: ignore[misc]
    """As in SB3, DDPG is TD3 with one critic and no target smoothing, so it has TD3's losses and extra arguments.

    :param policy_delay: the number of critic updates for each update of the actor and the target networks.
    """

    def __init__(self, *args: Any, policy_delay: PositiveInt = 1, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.policy_delay = policy_delay
