# submitit: a Slurm job array whose jobs save and requeue when they are pre-empted or run out of time.
defaults:
  - submitit_slurm
  - _self_

partition: null
timeout_min: 240
cpus_per_task: ${threads}
mem_gb: 4
signal_delay_s: 120 # time to save before the limit
max_num_timeout: 20 # under a short limit, submitit counts a pre-emption as a time-out
additional_parameters:
  requeue: true # not every cluster's default
