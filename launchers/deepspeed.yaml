# Each run on launcher.gpus_per_run local GPUs, with ZeRO-2. launcher.accelerate=zero3 also shards the weights.
kind: local
accelerate: zero2
