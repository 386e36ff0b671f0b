"""The errors that reach users as a message, not as a traceback."""

STOPPED_STATUS = 75  # the exit status after a signal: saved, so run the same command again


class UserError(ValueError):
    """The user's input is wrong. The message names the file or key, and the remedy."""


class TrainingError(RuntimeError):
    """The run cannot go on, for a reason that the message explains. Its last checkpoint is whole."""
