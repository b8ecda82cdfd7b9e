"""`task=search_qa`: a model answers questions by searching."""

from ablate.tasks.search_qa.task import SearchQA as SearchQA
