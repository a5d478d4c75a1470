# @package _global_
# FetchSlide on its scene, seen along the line from the puck to its goal.
defaults: [scene/ddpg_mlp, _self_]
tuning: fetch_slide_her_ddpg_mlp
scene: {} # The env's own, with any of the user's keys laid over it.
total_steps: 200_000
n_envs: 8 # One pass of the policy serves all eight.
pass_mark: {success_rate: 0.6}
eval: {every: 50_000, episodes: 100}
log: {every: 10_000}
policy: {net_arch: [192, 192, 192], value_range: [-50, 0]} # A cost of 1 a step is worth 1 / (1 - gamma).
algo:
  gamma: 0.98
  tau: 0.1
  n_steps: 3
  gradient_steps: ${updates_per_step:0.5}
  final_learning_rate: 5.0e-5
  action_penalty: 0.1
  saturation_penalty: null
  exploration_noise: 0.1
  random_action_share: 0.03
buffer:
  n_sampled_goal: 4
  goal_selection_strategy: {future: 3, final: 6, actual: 1}
  jitter_share: 1.0 # A strike scatters, and a goal just where the puck stopped would make each one look exact.
  priority_cap: 0.4
  relay: {share: 0.05, guide_distance: 0.07}
pipeline:
  action: # The hand rises only slowly. Otherwise it may learn to strike the puck's rim from above, which scatters it.
    rescale_action: {high: [1, 1, 0.25, 1]}
  input:
    frame: {key: relative_goal, heading: [0, 1]}
    drift: {piece: close_up, before: select, indices: [15, 21], scale: 0.005} # the speeds across that line
    object_yaw: null # The puck is round.
    select: # The fingers stay closed, so their columns are left out, as is the puck's spin.
      indices: {observation: [0, 1, 2, 3, 4, 5, 6, 7, 8, 14, 15, 16, 20, 21, 22]}
