# Run the same command on every machine, each with its own --machine_rank, and with the first machine's address
# as --main_process_ip. num_processes counts the GPUs of all machines. --out_dir must be on a shared disk.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
mixed_precision: fp16
num_processes: 2
num_machines: 2
machine_rank: 0
main_process_ip: 127.0.0.1
main_process_port: 29500
rdzv_backend: static
same_network: true
gpu_ids: all
use_cpu: false
