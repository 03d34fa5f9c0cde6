# Shares the optimizer state and the gradients among the GPUs. Needs `pip install deepspeed`.
# The script's flags set the clipping, the accumulation and the loss scale.
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
deepspeed_config:
  zero_stage: 2
mixed_precision: fp16
num_processes: 2
num_machines: 1
main_process_port: 0
use_cpu: false
