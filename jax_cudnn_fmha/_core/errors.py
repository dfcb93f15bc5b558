"""The package's own exceptions and warnings."""


class UnsupportedError(NotImplementedError):
    """cuDNN cannot serve a valid call, or its shapes are symbolic. The message gives the cause."""


class FallbackWarning(UserWarning):
    """A call on an NVIDIA GPU runs on the slower blockwise backend."""


class FusionWarning(UserWarning):
    """`fuse_attention` found nothing to fuse, or came after `grad`."""


class FusionError(ValueError):
    """The same under `strict=True`."""
