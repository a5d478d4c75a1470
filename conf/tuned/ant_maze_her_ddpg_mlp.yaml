# @package _global_
# An ant that sees its waypoint from its own body, and nothing of where it is.
# The observation holds the height, the torso's quaternion (1-4), the joints, the velocity (13-15), and forces from 27.
tuning: ant_maze_her_ddpg_mlp
total_steps: 80_000
n_envs: 4
pass_mark: {success_rate: 0.5}
eval: {every: 40_000, episodes: 10}
env: {action_repeat: 2, training_episode_steps: 240} # An ant on its back learns little.
planning: {spacing: 0.8, patience: 60} # The walls are 4 thick.
policy: {net_arch: [128, 128, 128], actor_averaging: 0.01}
algo:
  gamma: 0.95
  n_steps: 3
  gradient_steps: ${updates_per_step:0.5}
  learning_starts: 4_000
  random_action_share: 0.05
  action_noise: null
buffer: # Future goals alone would hide the cost of a fall, since they lie wherever the ant has fallen.
  goal_selection_strategy: {future: 2, episode: 1}
pipeline:
  action:
    scale_action: {scale: 0.2} # With its full strength it soon lands on its back.
  input:
    # The quaternion's w and z give half of the yaw, so two such turns lead into the ant's own frame.
    first_turn: {piece: frame, before: normalise, heading: [1, 4], vectors: {relative_goal: [[0, 1]], observation: [[13, 14]]}}
    first_heading: {piece: select, before: normalise, drop: [heading]}
    second_turn:
      piece: frame
      before: normalise
      heading: [1, 4]
      vectors: {relative_goal: [[0, 1]], observation: [[1, 4], [2, 3], [13, 14]]}
    select:
      before: normalise
      drop: [achieved_goal, desired_goal, heading]
      indices: {observation: [0, 1, 2, 3, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17, 18, 19, 20, 21, 22, 23, 24, 25, 26]}
