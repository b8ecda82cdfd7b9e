# Each run on launcher.gpus_per_run local GPUs, with DDP.
kind: local
accelerate: ddp
