# One GPU a run. For your site, copy it to launchers/NAME.yaml, or start that file with `extends: slurm`.
kind: slurm
partition: null
account: null
timeout_min: 240
gpus_per_run: 1
setup: [] # shell lines, such as `module load cuda`
sbatch: {} # any other option, such as `gres: gpu:a100:1`
cpu_sbatch: {} # for the job that makes the table, such as `partition: cpu`
