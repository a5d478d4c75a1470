# A Ray cluster that is already running. Its nodes need graphher installed and the sweep's folder mounted.
defaults:
  - ray
  - _self_

ray:
  init:
    address: auto
    object_store_memory: null # the launcher would set it, which Ray refuses for a running cluster
  remote:
    num_cpus: ${threads}
    num_gpus: auto # one for device=cuda, and an even share of those that there are for device=auto
