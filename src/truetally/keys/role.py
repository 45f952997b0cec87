"""The parts that a key can play in a run."""

from enum import Enum
from typing import Literal


class Role(Enum):
    """What a key measures.

    >>> Role.LOSS.better, Role.SCORE.better, Role.LEARNING_RATE.better
    ('lower', 'higher', None)
    """

    LOSS = "the training loss"
    LOSS_PART = "a part of the training loss, or a second reading of it"
    PENALTY = "a part of the loss that is free to rise, such as a KL term or an adversary's loss"
    VALIDATION_LOSS = "the loss on held-out data, or on one set of it"
    VALIDATION_PART = "a term beside the validation loss"
    PERPLEXITY = "a loss in other units, which may overflow where the loss does not"
    ERROR = "a measure of the model where lower is better"
    SCORE = "a measure of the model where higher is better"
    ACCURACY = "the share of answers that are right"
    WORST = "the highest single observation, such as a batch's loss, whose state has its id"

    REWARD = "the mean reward in reinforcement learning"
    REWARD_PART = "one reward function's figure, which is NaN where it applies to no sample"
    REWARD_SPREAD = "the reward's standard deviation within a group"
    UNIFORM_GROUPS = "the share of groups whose completions all have one reward"
    ENTROPY = "the policy's entropy"
    KL = "the policy's KL from its reference, for a token"
    SEQUENCE_KL = "the policy's KL from its reference, for a sequence"
    TRUNCATED = "the share of completions that end at the length limit"
    LENGTH = "the mean length of a completion"

    MARGIN = "the chosen answer's reward less the rejected one's"
    PAIR_ACCURACY = "the share of pairs that are ranked rightly"
    CHOSEN_LIKELIHOOD = "the chosen answers' log-likelihood"
    REJECTED_LIKELIHOOD = "the rejected answers' log-likelihood"
    CHOSEN_REWARD = "the chosen answers' reward"
    REJECTED_REWARD = "the rejected answers' reward"

    LEARNING_RATE = "the learning rate"
    GRADIENT_NORM = "the norm of the whole gradient"
    LOSS_SCALE = "fp16's loss scale"
    OVERFLOW_SCALE = "the loss scale just after an overflow"
    SKIPPED = "the steps that the loss scaler skipped"
    NONFINITE_STEPS = "the steps whose loss was NaN or inf"

    THROUGHPUT = "a rate that is steady while the machine is sound"
    RATE = "any other speed"
    STEP_TIME = "the milliseconds of a step, as a mean that is steady while the machine is sound"
    DURATION = "the time of one step, or of the steps so far"
    TIMER = "the time of a part of a step"
    WAITING_TIMER = "the time of a part of a step in which a quick rank waits for a slow one"
    RUNTIME = "the seconds that an evaluation or the whole run took"
    CLOCK = "the time so far"
    MACHINE = "any other figure of time or memory"

    COUNTER = "a count that only rises or hardly moves"
    TENSOR = "a statistic of a watched tensor"
    LAYER = "a norm of one layer"
    GUARD = "the guard's evidence"
    OTHER = "unknown"

    def __repr__(self) -> str:
        return f"Role.{self.name}"

    @property
    def better(self) -> Literal["lower", "higher"] | None:
        """Which way is better, if either is."""
        if self.is_loss or self in (Role.PERPLEXITY, Role.ERROR):
            return "lower"
        return "higher" if self.is_score or self in (Role.THROUGHPUT, Role.RATE) else None

    @property
    def is_loss(self) -> bool:
        """Whether it is a loss or a part of one, in training or in validation."""
        return self in TRAINING_LOSSES or self in VALIDATION_LOSSES

    @property
    def is_score(self) -> bool:
        """Whether it measures the model, and higher is better."""
        return self in (Role.SCORE, Role.ACCURACY, Role.PAIR_ACCURACY, Role.REWARD)

    @property
    def is_of_a_part(self) -> bool:
        """Whether it is a layer's, a tensor's or the guard's, of which a run has very many."""
        return self in (Role.TENSOR, Role.LAYER, Role.GUARD)

    @property
    def is_of_the_machine(self) -> bool:
        """Whether it is a time, a speed or memory, which two equal trainings need not share."""
        return self in _OF_THE_MACHINE


TRAINING_LOSSES = (Role.LOSS, Role.LOSS_PART, Role.PENALTY)
VALIDATION_LOSSES = (Role.VALIDATION_LOSS, Role.VALIDATION_PART)
_OF_THE_MACHINE = (
    *(Role.THROUGHPUT, Role.RATE, Role.STEP_TIME, Role.DURATION, Role.TIMER, Role.WAITING_TIMER),
    *(Role.RUNTIME, Role.CLOCK, Role.MACHINE),
)
