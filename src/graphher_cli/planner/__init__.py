"""Far goals: a graph of the goals that have been achieved, and waypoints along its shortest paths."""
