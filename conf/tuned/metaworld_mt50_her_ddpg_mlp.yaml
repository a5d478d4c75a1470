# @package _global_
# MT50, from the success flag alone. These values are not tuned.
defaults: [metaworld_mt10_her_ddpg_mlp, _self_]
tuning: metaworld_mt50_her_ddpg_mlp
total_steps: 1_500_000
n_envs: 5 # Each holds ten of the tasks.
pass_mark: null
eval: {every: 750_000}
log: {every: 50_000}
policy: {net_arch: [192, 192, 192]}
