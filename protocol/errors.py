"""The ways a request can fail, named once for both processes."""

from enum import StrEnum


class Fault(StrEnum):
    INVALID_REQUEST = "invalid_request"
    CONTEXT_OVERFLOW = "context_overflow"
    UNAUTHORIZED = "unauthorized"
    FORBIDDEN = "forbidden"
    NOT_FOUND = "not_found"
    UNKNOWN_MODEL = "unknown_model"
    TOO_LARGE = "too_large"
    QUEUE_FULL = "queue_full"
    UNAVAILABLE = "unavailable"
    INTERNAL = "internal"


class RequestError(Exception):
    """Ends one request and no other. The message is shown to the client."""

    def __init__(self, message: str, fault: Fault = Fault.INVALID_REQUEST) -> None:
        super().__init__(message)
        self.message = message
        self.fault = fault


def not_finite(output: str) -> RequestError:
    cause = f"{output} is not finite, as happens when float16 overflows"
    return RequestError(f'{cause}. Give the model dtype = "auto" and weights in bfloat16', Fault.INTERNAL)


def context_overflow(prompt_tokens: int, context: int) -> RequestError:
    # Agents compact their history when they see these words: Anthropic's first, then OpenAI's.
    return RequestError(
        f"prompt is too long: {prompt_tokens} tokens > {context - 1} maximum. "
        f"This model's maximum context length is {context} tokens, the reply included.",
        Fault.CONTEXT_OVERFLOW,
    )
