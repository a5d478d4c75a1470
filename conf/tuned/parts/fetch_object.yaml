# @package _global_
# What the Fetch tasks with an object share. Their observation holds:
#   0-2 gripper   3-5 object   6-8 object - gripper   9-10 fingers   11-13 object's Euler angles
#   14-16 object's velocity - gripper's   17-19 its angular velocity   20-22 gripper's velocity   23-24 fingers'
policy:
  net_arch: [128, 128, 128]
  actor_averaging: 0.01
algo:
  n_steps: 2
  action_penalty: 0.4
  random_action_share: 0.1
buffer:
  priority_share: 0.5
  priority_cap: 0.01
  relay:
    effector: [0, 1, 2]
pipeline:
  learner:
    mirror_x:
      piece: mirror
      centre: 1.342
      positions: {observation: [0, 3], achieved_goal: [0], desired_goal: [0]}
      negate: {observation: [6, 12, 13, 14, 18, 19, 20], action: [0]}
    mirror_y:
      piece: mirror
      centre: 0.749
      positions: {observation: [1, 4], achieved_goal: [1], desired_goal: [1]}
      negate: {observation: [7, 11, 13, 15, 17, 19, 21], action: [1]}
      swap: {observation: [[9, 10], [23, 24]]}
  input:
    frame:
      before: normalise
      heading: [6, 7]
      vectors: {observation: [[6, 7], [14, 15], [17, 18], [20, 21]], relative_goal: [[0, 1]], action: [[0, 1]]}
      angles: {observation: [13]}
    gripper_yaw: {piece: periodic, before: normalise, key: heading, folds: 2}
    object_yaw: {piece: periodic, before: normalise, indices: [13], folds: 4}
    relay_slots: {before: normalise}
    near_object: {piece: close_up, before: normalise, indices: [6, 7, 8], scale: 0.03}
    near_goal: {piece: close_up, before: normalise, key: relative_goal, scale: 0.03}
    select: # no absolute x or y, so what is learnt in one place holds everywhere on the table
      before: normalise
      drop: [achieved_goal, desired_goal, heading]
      indices: {observation: [2, 5, 6, 7, 8, 9, 10, 14, 15, 16, 17, 18, 19, 20, 21, 22, 23, 24]}
