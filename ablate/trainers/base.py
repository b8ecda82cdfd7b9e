"""Ways in which training ends early that are no error in the user's code."""


class Interrupted(Exception):
    """A stop was asked for, and all that was done so far is saved."""


class Diverged(Exception):
    """The loss or the weights stopped being numbers."""


class Killed(Exception):
    """A process that did the work was killed, so another attempt may well succeed."""
