"""The causes for which a message is reported on the rejected topic, and their exceptions."""

from enum import StrEnum


class RejectionCause(StrEnum):
    """The values are public: `Rejection.cause`, and the `cause` label of `rejected_total`."""

    MALFORMED = "malformed"
    TOO_LARGE = "too_large"
    MISDATED = "misdated"
    MISALIGNED = "misaligned"
    TOO_MANY_STATIONS = "too_many_stations"
    TOO_OLD = "too_old"
    """Only in rejections stored by earlier versions, which refused corrections after 720 h."""
    IMPOSSIBLE_VALUE = "impossible_value"
    MODEL_FAILED = "model_failed"
    DUPLICATE_ORIGIN = "duplicate_origin"
    UNLISTED_STATION = "unlisted_station"
    RETIRED_STATION = "retired_station"
    FORWARDING_LOOP = "forwarding_loop"

    @property
    def keeps_values(self) -> bool:
        """Whether the message's valid values were stored, so that it must not be resent."""
        return self in {self.IMPOSSIBLE_VALUE, self.MODEL_FAILED, self.DUPLICATE_ORIGIN}


class InvalidMessageError(ValueError):
    """The entire message is rejected. The error text is the rejection's `reason`."""

    def __init__(self, cause: RejectionCause, reason: str) -> None:
        super().__init__(reason)
        self.cause = cause


class MalformedMessageError(InvalidMessageError):
    def __init__(self, reason: str) -> None:
        super().__init__(RejectionCause.MALFORMED, reason)


class UnalignedTimeError(MalformedMessageError):
    """The message's time is not on a quarter hour, which suggests a sub-hourly sample."""
