"""`task=recommend`: a model predicts a user's next item as a semantic ID."""

from ablate.tasks.recommend.task import Recommend as Recommend
