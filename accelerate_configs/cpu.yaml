# One process on all the CPU's cores, even if there is a GPU.
compute_environment: LOCAL_MACHINE
distributed_type: 'NO'
mixed_precision: 'no'
num_processes: 1
num_machines: 1
use_cpu: true
