# metrics.csv and episodes.csv alone; every logger writes those.
csv: {}
