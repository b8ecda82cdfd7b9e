# `components` rise in a line from a third to their full weight over 30 updates.
components: ${task.late_components}
interpolation: linear
steps: 30
