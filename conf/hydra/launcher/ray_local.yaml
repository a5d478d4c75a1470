# Ray, started on this machine for the length of the sweep.
defaults:
  - ray
  - _self_

ray:
  init:
    address: local
    include_dashboard: false
  remote:
    num_cpus: ${threads}
    num_gpus: auto # one for device=cuda, and an even share of those that there are for device=auto
