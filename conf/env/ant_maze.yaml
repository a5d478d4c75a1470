# @package _global_
# Walk an ant through a U-maze, by waypoints.
env:
  name: ant_maze
  id: AntMaze_UMaze-v5
scene: null # There is nothing to push.
planner: graph
