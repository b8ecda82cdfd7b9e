# The last checkpoint, decoded greedily.
temperature: 0
