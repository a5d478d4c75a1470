# joblib: as many jobs at once as this machine's cores can take.
defaults:
  - joblib
  - _self_

n_jobs: -1 # the cores, divided by what one job uses
batch_size: 1 # a batch of long jobs would leave other workers idle
