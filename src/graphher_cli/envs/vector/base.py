from graphher_cli.envs.vector.in_process import EnvFns, SlotVecEnv, common_space

__all__ = ["EnvFns", "SlotVecEnv", "common_space"]
