# Any schedule: curriculum.points=[{step:0,factors:{tool:0}},{step:50}]
points: ???
interpolation: step
