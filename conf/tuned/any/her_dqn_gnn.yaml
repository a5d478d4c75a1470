# @package _global_
# Starting values for any graph goal env with discrete actions.
tuning: any/her_dqn_gnn
algo:
  gamma: 0.9
  batch_size: 64
  learning_starts: 500
