"""The errors that reach users as a message, not as a traceback."""


class UserError(ValueError):
    """The user's input is wrong. The message names the file or key, and the remedy."""


class TrainingError(RuntimeError):
    """The run cannot go on, for a reason that the message explains. Its last checkpoint is whole."""
