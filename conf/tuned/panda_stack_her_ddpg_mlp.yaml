# @package _global_
# PandaStack, with a slower arm: at full speed it throws the cubes off the table.
defaults: [scene/ddpg_mlp, _self_]
tuning: panda_stack_her_ddpg_mlp
scene: {} # The env's own, with any of the user's keys laid over it.
total_steps: 80_000
n_envs: 4
pass_mark: {success_rate: 0.8}
eval: {every: 40_000, episodes: 50}
log: {every: 5_000}
algo: {train_freq: 12, gamma: 0.98, final_learning_rate: 2.0e-4, random_action_share: 0.05}
pipeline:
  env:
    focus: {care: 1.0, setback: 1.0}
  action:
    rescale_action: {low: [-0.5, -0.5, -0.5, -1], high: [0.5, 0.5, 0.5, 1]}
