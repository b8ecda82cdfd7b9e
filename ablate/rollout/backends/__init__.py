"""What generates the tokens of an episode: a model in this process, vLLM, or a server."""
