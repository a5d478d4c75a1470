# @package _global_
# One pass over several graphs costs little more than one over a single graph.
tuning: any/graph_ppo_gnn
n_envs: 8
algo:
  learning_rate: 1.0e-3
  gamma: 0.97
  n_steps: 128
  n_epochs: 4
