# @package _global_
# PandaStack, with the values of Fetch's towers. The env's own test is too loose for a stack, so the learner's is tighter.
defaults: [fetch_stack_her_ddpg_mlp, _self_]
tuning: panda_stack_her_ddpg_mlp
scene: {play: {tolerance: 0.015}}
total_steps: 30_000
eval: {every: 15_000}
env: {train_past_success: true} # The env ends an episode while the second cube is still in the air.
log: {info_keys: []}
algo: {imitation: 4.0} # Play fails half of the time with this arm, so the policy must be free to do better.
buffer:
  objects: {credit_within: 0.015}
pipeline:
  env:
    focus: {tolerance: 0.025, precision: 0.015}
