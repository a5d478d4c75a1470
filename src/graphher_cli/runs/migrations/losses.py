"""Where the algorithms' classes were."""

from graphher_cli.runs.migrations import RENAMED

RENAMED |= {"algorithms.ddpg": "algorithms.td3", "algorithms.tqc": "algorithms.sac"}
