"""The error that users are meant to read."""


class OmniError(Exception):
    """A failure whose message names the cause and the remedy. The command prints it without a traceback."""


class CannotWrite(OSError, OmniError):
    """A file could not be written, and is as it was. It takes the number, cause and path of an `OSError`."""

    def __str__(self) -> str:
        return f"Cannot write {self.filename} ({self.strerror}). Make room there, or choose a writable folder."


class WriteFailed(OmniError):
    """This rank could not write its part of a checkpoint. The others finish theirs, and then all clean up."""


def require(condition: object, message: str) -> None:
    """Raise an `OmniError` unless `condition` holds."""
    if not condition:
        raise OmniError(message)


def first_line(error: Exception) -> str:
    """The first line of a library's message, which may go on for a page."""
    return str(error).strip().partition("\n")[0]
