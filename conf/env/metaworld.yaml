# Any of Meta-World's 50 tasks: env.kwargs.task=door-open (needs the extra `metaworld`).
name: metaworld
id: graphher/MetaWorld-v0
kwargs: {task: pick-place}
goal: {achieved: [4, 5, 6], desired: [36, 37, 38]}
scene: # All 50 tasks share these columns.
  columns: 36
  effector: {position: [0, 1, 2], actions: [0, 1, 2], tip: [0, 0, -0.045], stride: 0.01, lag: 4}
  gripper: {position: [3], action: 3, closes: 1}
  object: {position: [4, 5, 6]}
  points: [[11, 12, 13]] # A second object, or zeros.
  previous: {18: 0, 19: 1, 20: 2, 21: 3, 22: 4, 23: 5, 24: 6}
  # The objects' quaternions, whose order differs between tasks, and the rest of the previous frame.
  ignore: [7, 8, 9, 10, 14, 15, 16, 17, 25, 26, 27, 28, 29, 30, 31, 32, 33, 34, 35]
  hold: true
