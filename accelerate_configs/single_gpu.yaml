# One GPU, in fp16.
compute_environment: LOCAL_MACHINE
distributed_type: 'NO'
mixed_precision: fp16
num_processes: 1
num_machines: 1
use_cpu: false
