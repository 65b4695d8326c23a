"""A teacher whose weights are an exponential moving average (EMA) of the student's."""

import torch

from common.policy import Policy, Student
from common.rollouts import Player


class Ema(Policy):
    """It begins as the student. To checkpoint it, call `run.remember_weights("ema", ema.parameters)`.

    With LoRA, the two factors of each adapter are averaged, and the weights beneath them stay as they are.
    """

    def __init__(self, student: Student, player: Player, rate: float) -> None:
        super().__init__(player.cfg.student, player.cfg, player.retell)
        self.parameters = {name: self.model.get_parameter(name) for name in student.parameters}
        self.model.requires_grad_(False)
        self._student = student
        self._rate = rate
        self._version = student.version

    @torch.no_grad()
    def update(self) -> None:
        """After `student.step()`: ema = (1 - rate) * ema + rate * student. Each rank updates its own shards."""
        if self._version == self._student.version:  # the step was skipped
            return
        self._version = self._student.version
        for name, weight in self.parameters.items():
            weight.lerp_(self._student.parameters[name], self._rate)

    def _prepare(self) -> None:
        """Weights that require a gradient are placed as the student's are: sharded, and in fp32.

        In bf16, a hundredth of a small step would be rounded away, and the average would never move.
        """
        self._make_trainable()
