"""The exceptions that gin-rt raises."""


class Error(RuntimeError):
    """Any error of gin-rt's.

    `kind` is a name that no release changes, such as "peer_failed".
    `culprit` is the rank that caused the error, if that is known.
    """

    def __init__(self, message: str, kind: str = "internal", culprit: int | None = None) -> None:
        super().__init__(message)
        self.kind = kind
        self.culprit = culprit


class InvalidInputError(Error, ValueError):
    """An argument or a setting is not acceptable. Nothing was queued."""


class MismatchError(Error):
    """The ranks disagree on a setting, a size, or their collective calls."""


class DeadlineError(Error, TimeoutError):
    """A wait has passed the communicator's timeout."""


class PeerFailedError(Error):
    """Another rank has died, frozen, aborted, failed or left."""


class AbortedError(Error):
    """This communicator was aborted."""
