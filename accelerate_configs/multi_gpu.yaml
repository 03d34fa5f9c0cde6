# One process for each GPU of this machine. Set num_processes to their number.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
mixed_precision: fp16
num_processes: 2
num_machines: 1
gpu_ids: all
main_process_port: 0
use_cpu: false
