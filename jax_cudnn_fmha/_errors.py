"""The package's own exception and warning."""


class UnsupportedError(NotImplementedError):
    """cuDNN cannot serve a valid call. The message gives the cause."""


class FallbackWarning(UserWarning):
    """A call on an NVIDIA GPU runs on the slower blockwise backend."""
