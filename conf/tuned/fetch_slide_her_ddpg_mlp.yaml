# @package _global_
# FetchSlide. The goal is out of reach in x, so there is no mirror in x and positions stay absolute.
tuning: fetch_slide_her_ddpg_mlp
defaults: [parts/fetch_object, _self_]
total_steps: 500_000
n_envs: 8 # one pass of the policy serves all eight
pass_mark: {success_rate: 0.6}
eval: {every: 50_000, episodes: 100}
log: {every: 10_000}
algo:
  gamma: 0.98
  tau: 0.1
  n_steps: 3
  gradient_steps: 25
  final_learning_rate: 5.0e-5
  action_penalty: 0.1
  saturation_penalty: null
  exploration_noise: 0.1
  random_action_share: 0.03
buffer:
  n_sampled_goal: 9
  goal_selection_strategy: {future: 4, final: 4, actual: 1}
  priority_cap: 0.4
  relay: {share: 0.05, guide_distance: 0.07}
pipeline:
  learner: {mirror_x: null}
  input:
    gripper_yaw: {folds: 1}
    object_yaw: null
    select:
      indices: {observation: [0, 1, 2, 3, 4, 5, 6, 8, 14, 15, 16, 17, 18, 19, 20, 21, 22]}
