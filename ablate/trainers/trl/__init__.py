"""The default trainer: GRPO with TRL. `grpo.py` holds the training step, and `sft.py` the warm start."""

from ablate.spec.config import Config
from ablate.trainers.base import Capabilities, Trainer, Training
from ablate.trainers.trl.fields import check_fields
from ablate.trainers.trl.releases import refuse_old_objectives


class TrlTrainer:
    can = Capabilities(
        use_rollouts=True, resume=True, distribute=True, report_progress=True, share_beginning=True
    )

    def validate(self, config: Config) -> None:
        if config.train.trl:
            check_fields(config.train.trl)
            refuse_old_objectives(config.train.trl)

    def train(self, run: Training) -> None:
        from ablate.trainers.trl import grpo

        grpo.train(run)


TRAINER: Trainer = TrlTrainer()
