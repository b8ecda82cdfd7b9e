# A config for `accelerate launch`. ablate fills in the processes, nodes and port.
distributed_type: MULTI_GPU
