# Strike a puck to a point beyond the Panda arm's reach (needs the extra `panda`).
name: panda_slide
id: panda_gym:PandaSlide-v3
action_repeat: 1 # A strike needs fine timing.
scene:
  tolerance: 0.05
  effector: {position: [0, 1, 2], velocity: [3, 4, 5], actions: [0, 1, 2]}
  object: {position: [6, 7, 8], velocity: [12, 13, 14]}
  mirrors: {"y": 0.0}
  frame: true
  ignore: [9, 10, 11, 15, 16, 17] # The puck is round, so its angles do not matter.
