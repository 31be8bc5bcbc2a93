"""The errors that users are meant to read. The command line prints them without a traceback."""


class InputError(ValueError):
    """Bad settings, data or files. The message names the cause and the mend."""


class RunError(RuntimeError):
    """A run that cannot go on although its input was valid. Finished stages are kept."""


def require_utf_8(path: str) -> None:
    """For a path that goes into the run's own files. The names below it may be any bytes."""
    try:
        path.encode()
    except UnicodeEncodeError:
        raise InputError(f"The path {path!a} is not UTF-8. Rename that file or folder.") from None
