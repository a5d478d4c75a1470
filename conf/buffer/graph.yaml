# @package _global_
# On-policy rollouts of graphs, for PPO and A2C.
buffer:
  name: graph
pipeline:
  input:
    normalise: {}
