# One SLURM job for each group of concurrent runs. A job that is preempted or times out is requeued, and resumes.
defaults:
  - submitit_slurm
name: nadirlab
gpus_per_node: ${devices} # of each job's own runs; none for device=cpu
cpus_per_task: 8
mem_gb: 32
timeout_min: 240
max_num_timeout: 100
stderr_to_stdout: true
additional_parameters:
  requeue: true
