# @package _global_
# On-policy rollouts, for PPO and A2C.
buffer:
  name: rollout
pipeline:
  input:
    normalise: {}
