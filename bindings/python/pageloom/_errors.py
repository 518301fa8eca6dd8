"""The exceptions."""


class Error(RuntimeError):
    """A call has failed, and has changed nothing."""


class OutOfMemoryError(Error, MemoryError):
    """The device, or the cap, has no room."""


class InvalidArgumentError(Error, ValueError):
    """An argument is invalid, or the call is not allowed at this point."""


class UnsupportedError(Error):
    """The device or its driver cannot do this."""


class DriverMissingError(Error):
    """The driver is not installed, is too old or has no device."""
