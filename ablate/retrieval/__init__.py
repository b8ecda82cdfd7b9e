"""Retrievers: BM25 and dense indexes, clients for running servers, and a server of our own."""
