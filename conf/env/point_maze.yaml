# Steer a ball through a U-maze; env.kwargs.continuing_task=false ends episodes at the goal.
name: point_maze
id: PointMaze_UMaze-v3
kwargs:
  continuing_task: true
