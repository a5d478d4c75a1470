# @package _global_
# Starting values for any graph goal env with continuous actions.
tuning: any/her_ddpg_gnn
algo:
  gamma: 0.95
  tau: 0.05
  saturation_penalty: 0.001
  exploration_noise: 0.2
  random_action_share: 0.2
  learning_starts: 500
  batch_size: 64
