"""The error that users are meant to read."""


class OmniError(Exception):
    """A failure whose message names the cause and the remedy. The command prints it without a traceback."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise OmniError(message)
