"""The exceptions. Each message names the cause and, where there is one, the cure."""


class Error(Exception):
    """The base class of slingrail's exceptions."""


class SettingError(Error, ValueError):
    """A setting, or a file that one names, cannot be used."""


class ArgumentError(Error, ValueError):
    """An argument cannot be used, or is past a limit."""


class MismatchError(ArgumentError):
    """A tensor's name, shape, type or pages differ between the two sides. Nothing has moved."""


class ArgumentTypeError(ArgumentError, TypeError):
    """An argument is of a type that cannot be used."""


class OutOfRangeError(ArgumentError, IndexError):
    """An index does not fit a tensor's shape."""


class UnknownNameError(ArgumentError, KeyError):
    """No tensor has that name."""

    # A KeyError would show its message in quotes.
    __str__ = ArgumentError.__str__


class MetadataError(Error, ValueError):
    """Metadata is cut short, altered, of another kind, or from another release."""


class StoreError(Error, OSError):
    """The store of a publisher or a subscriber cannot be read or written, or is not private."""


class DeviceError(Error):
    """A GPU or its runtime failed, or its memory cannot take the path that it would have to."""


class NetworkError(Error, ConnectionError):
    """No network can be opened, or none that works leads to the peer."""


class PeerLostError(NetworkError):
    """The peer has ended, or has been silent for `timeout`."""


class RefusedError(Error):
    """The peer refused the transfer, usually because it has closed those tensors."""


class NotificationsFullError(Error):
    """The peer has too many notifications that it has not collected."""


class WaitTimeoutError(Error, TimeoutError):
    """A wait has timed out. A transfer keeps running, and a pull of weights has been stopped."""


class CancelledError(Error):
    """The transfer was cancelled, or was posted after its tensors or its peer were closed."""


class ClosedError(Error):
    """The object, or its engine, has been closed."""


class MovedError(ClosedError):
    """A registered tensor has been given other memory, which closed its registration."""
