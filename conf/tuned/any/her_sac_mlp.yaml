# @package _global_
# Sparse rewards are small beside the entropy bonus that SAC starts with.
tuning: any/her_sac_mlp
algo:
  gamma: 0.95
  tau: 0.05
  ent_coef: auto_0.1
  learning_starts: 500
