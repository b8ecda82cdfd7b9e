# The same weights at every step, and shuffled data.
components: []
