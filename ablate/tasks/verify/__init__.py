"""`task=verify`: a model reads other models' solutions, at a price, and submits an answer."""

from ablate.tasks.verify.task import Verify as Verify
