# Stack two cubes with the Panda arm (needs the extra `panda`).
name: panda_stack
id: panda_gym:PandaStack-v3
scene:
  tolerance: 0.055 # For each cube. The env allows 0.1 for both together.
  objects: {columns: [[7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17, 18], [19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 29, 30]]}
  effector: {position: [0, 1, 2], velocity: [3, 4, 5], actions: [0, 1, 2]}
  gripper: {position: [6], action: 3}
  object: {position: [7, 8, 9], tilt: [10, 11], yaw: 12, velocity: [13, 14, 15], symmetry: 4, reach: 0.04}
  ignore: [16, 17, 18]
  mirrors: {x: 0.0, "y": 0.0}
  anywhere: true
