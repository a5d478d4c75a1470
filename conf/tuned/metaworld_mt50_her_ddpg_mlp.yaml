# @package _global_
# MT50, from the success flag alone.
defaults: [metaworld_mt10_her_ddpg_mlp, _self_]
tuning: metaworld_mt50_her_ddpg_mlp
total_steps: 1_500_000
pass_mark: {success_rate: 0.85}
eval: {every: 750_000}
log: {every: 50_000}
policy: {net_arch: [256, 256, 256]}
algo:
  gradient_steps: ${updates_per_step:0.34} # They then take about as long as the simulators, which have the other core.
