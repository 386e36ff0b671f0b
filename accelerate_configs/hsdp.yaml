# HSDP: groups of processes shard the model, and each group is a replica. The replicas follow --num_processes.
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
num_machines: 1
num_processes: 4
fsdp_config:
  fsdp_version: 2
  fsdp_reshard_after_forward: true
  fsdp_offload_params: false
parallelism_config:
  parallelism_config_dp_shard_size: 2
