# Two processes on a machine with no GPU, for trying several processes.
# Accelerate's MULTI_CPU needs mpirun, and without it silently starts one process.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
mixed_precision: 'no'
num_processes: 2
num_machines: 1
gpu_ids: all
main_process_port: 0
use_cpu: false
