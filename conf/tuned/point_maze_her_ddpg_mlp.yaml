# @package _global_
# The U-maze, whether or not episodes end at the goal.
tuning: point_maze_her_ddpg_mlp
total_steps: 40_000
n_envs: 4
pass_mark: {success_rate: 0.9}
eval: {every: 20_000, episodes: 30}
policy: {actor_averaging: 0.01}
algo: {gamma: 0.99, n_steps: 5, gradient_steps: "${updates_per_step:0.5}", saturation_penalty: 0.02}
buffer: # Goals from the same episode seldom lie behind the wall, so with those alone the ball gets stuck at it.
  goal_selection_strategy: {future: 1, random: 1, actual: 1}
pipeline:
  learner:
    reward_scale: {scale: 10} # A distant reward of 1 would be too small beside the saturation penalty.
