# @package hydra
# Where a sweep writes. A job's folder is an ordinary run folder, with none of Hydra's files in it.
run:
  dir: .
sweep:
  dir: runs/sweeps/${now:%Y%m%d-%H%M%S-%f}
  subdir: ${hydra.job.num}
output_subdir: null
job:
  chdir: false
