# @package _global_
# On-policy rollouts of graphs, for PPO and A2C.
buffer:
  name: graph
  component: {target: graphher_cli.buffers.GraphRolloutBuffer, policies: [gnn], on_policy: true}
pipeline:
  input:
    normalise: {}
