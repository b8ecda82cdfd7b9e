# launcher=cluster: your SLURM site. Add --dry_run to read the sbatch scripts first.
extends: slurm
partition: null # null leaves it to the site
account: null
timeout_min: 240 # a run that needs longer saves itself and is requeued
gpus_per_run: 1
mem_gb: null
slots: 8 # the most jobs at once
setup: [] # shell lines that run first, such as "module load cuda"
sbatch: {} # any other option, such as `gres: "gpu:a100:1"`
cpu_sbatch: {} # for the job that makes the table, such as `partition: cpu`
