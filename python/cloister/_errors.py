"""Exceptions and warnings."""


class Error(Exception):
    """The base of Cloister's errors. Raised itself when a disk or the memory fails."""


class InputError(Error):
    """A file, a tensor or an argument is invalid."""


class NetworkError(Error):
    """A server cannot be reached, or has failed."""


class OverloadedError(NetworkError):
    """The queue of each server that could be reached is full. Try again later."""


class AttestationError(Error):
    """A peer is not one that the trust file accepts, or does not accept the caller."""


class IntegrityError(Error):
    """A sealed file was changed, or the key is not its key."""


class BudgetError(Error):
    """The model does not fit the memory budget. The message gives the smallest that works."""


class ProgramError(Error):
    """A job's program has failed."""


class SimulationWarning(UserWarning):
    """The service runs on the simulated platform, which protects nothing."""
