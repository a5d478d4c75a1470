# @package _global_
# Starting values for any goal env with discrete actions.
tuning: any/her_dqn_mlp
algo:
  gamma: 0.9
  batch_size: 128
  learning_starts: 500
