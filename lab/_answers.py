"""What chores answers to a right command. The scripted writer and agent read it, as a model would."""

WORKED = ("You have it.", "That worked.", "The chore is done.")
