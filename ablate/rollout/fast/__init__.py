"""Fast paths for a model in this process. Each has a plain counterpart, and a switch in `train.fast`."""
