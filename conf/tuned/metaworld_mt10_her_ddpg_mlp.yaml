# @package _global_
# MT10, from the success flag alone.
defaults: [metaworld_her_ddpg_mlp, _self_]
tuning: metaworld_mt10_her_ddpg_mlp
total_steps: 200_000
n_envs: 5 # One pass of the policy serves all five, and their workers keep two cores busy.
pass_mark: {success_rate: 0.9}
eval: {every: 100_000, episodes: 10}
log: {every: 10_000}
algo:
  gradient_steps: ${updates_per_step:0.5} # Each update serves all tasks.
  final_learning_rate: 2.0e-4
