# @package _global_
# PandaSlide on its scene, seen along the line from the puck to its goal.
defaults: [scene/ddpg_mlp, _self_]
tuning: panda_slide_her_ddpg_mlp
scene: {play: {noise: 0.03}} # A strike is lost by a few millimetres.
total_steps: 60_000
n_envs: 8
pass_mark: {success_rate: 0.7}
eval: {every: 30_000, episodes: 100}
log: {every: 10_000}
policy: {net_arch: [192, 192, 192]}
algo:
  n_steps: 3
  gradient_steps: ${updates_per_step:0.5}
  policy_delay: 1
  imitation: 4.0
  final_learning_rate: 5.0e-5
  action_penalty: 0.05
  exploration_noise: 0.05
  random_action_share: 0.0
buffer:
  n_sampled_goal: 1
  ends_on_success: false # Otherwise every strike is at full speed.
  priority_cap: 0.4
  relay: {share: 0.05}
pipeline:
  input:
    frame: {key: relative_goal, heading: [0, 1]}
    drift: {piece: close_up, before: select, indices: [4, 13], scale: 0.05} # the speeds across that line
