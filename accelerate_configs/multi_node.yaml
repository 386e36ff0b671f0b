# Several machines: HSDP with one replica on each 8-GPU node. train.sbatch starts it under Slurm.
# On each node, pass --machine_rank, --main_process_ip, --num_machines and --num_processes (the total).
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
num_machines: 2
num_processes: 16
main_process_port: 29500
rdzv_backend: static
same_network: true
fsdp_config:
  fsdp_version: 2
  fsdp_reshard_after_forward: true
  fsdp_offload_params: false
parallelism_config:
  parallelism_config_dp_shard_size: 8
