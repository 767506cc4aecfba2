"""The one exception that Stoker raises on purpose."""


class StokerError(Exception):
    """A problem that the user can fix. The message names the cause and the remedy.

    The command line prints it without a traceback and exits with `status`.
    """

    status = 2
