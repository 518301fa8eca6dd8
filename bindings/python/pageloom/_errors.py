"""The exceptions."""


class Error(RuntimeError):
    """A call has failed, and has changed nothing."""


class OutOfMemoryError(Error, MemoryError):
    """The device, or the cap, has no room."""


class InvalidArgumentError(Error, ValueError):
    """The call breaks its contract."""


class UnsupportedError(Error):
    """The device or its driver cannot do this."""


class DriverMissingError(Error):
    """The driver is not installed, is too old or has no device."""
