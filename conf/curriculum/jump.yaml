# `components` weigh a third for the first 30 updates, and then in full.
components: ${task.late_components}
interpolation: step
steps: 30
