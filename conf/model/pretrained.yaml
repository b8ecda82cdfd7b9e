# Any causal model, trained in full. `model=OWNER/NAME` and `model=FOLDER` choose this.
name: ???
