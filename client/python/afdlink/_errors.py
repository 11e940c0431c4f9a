class Error(Exception):
    """The base of afdlink's errors. After any of them a rank is still usable, unless it has been replaced."""


class InvalidArgument(Error, ValueError):
    """The call was refused, and changed nothing."""


class Timeout(Error, TimeoutError):
    """The message names who was awaited. The request is still open: wait again, cancel it, or send another."""


class PeerLost(Error):
    """A rank that was needed has exited. Wait again for its successor, or dispatch again to its replicas."""


class RemoteError(Error):
    """An FFN rank answered with `Ffn.fail`."""


class SpecMismatch(Error):
    """The group is running with another spec."""


class Unavailable(Error):
    """A daemon, a rank or a resource cannot be had."""
