# @package _global_
# Steer a ball between far places of a large maze, by waypoints.
env:
  name: point_maze_large
  id: PointMaze_Large_Diverse_GR-v3
scene: null # There is nothing to push.
planner: graph
