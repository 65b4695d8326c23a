"""How an expert's action is written where the instructions ask for reasoning."""

from envs import Env

# The same before every action. After SFT on a thought that names the action, or only its kind, a model decides in the
# thought and copies that. A loss on the action's tokens, such as OVCSD's, then has nothing to change.
_THOUGHT = "I will choose the next action."


class WithThought(Env):
    _reasoning: bool  # the argument of that name, which a subclass's constructor keeps here

    def reply(self, action: str) -> str:
        return f"<think>{_THOUGHT}</think>\n<action>{action}</action>" if self._reasoning else action
