# @package _global_
# Hindsight experience replay for goal envs, flat or graph.
buffer:
  name: her
  component: {target: graphher_cli.buffers.HindsightReplayBuffer, policies: [mlp, gnn, cnn], hindsight: true}
  n_sampled_goal: 4
  goal_selection_strategy: future
  horizon: null
  relabel: sample
  priority_share: 0.0
  priority_cap: null
  ends_on_success: null
  keep_extra_reward: false
  relay: null
pipeline:
  input:
    relative_goal: {}
    normalise: {}
