# @package _global_
# PandaStack, with the values of Fetch's towers.
defaults: [fetch_stack_her_ddpg_mlp, _self_]
tuning: panda_stack_her_ddpg_mlp
scene: {} # The env's own, with any of the user's keys laid over it.
total_steps: 30_000
env: {train_past_success: true} # The env ends an episode while the second cube is still in the air.
log: {info_keys: []}
