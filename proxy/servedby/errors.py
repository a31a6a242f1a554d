"""The one kind of failure that is shown as a message rather than as a traceback."""


class UserError(Exception):
    """Something that the operator can put right. The message names the input and the cause, never a key."""
