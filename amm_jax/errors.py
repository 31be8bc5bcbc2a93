"""The errors that users are meant to read. The command line prints them without a traceback."""


class InputError(ValueError):
    """Bad settings, data or files. The message names the cause and the mend."""


class RunError(RuntimeError):
    """A run that cannot go on although its input was valid. Finished stages are kept."""
