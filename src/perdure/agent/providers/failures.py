"""Which of a provider's failures are worth another attempt, and which need a shorter history."""

from pydantic_ai import exceptions as ai

from perdure.errors import ModelError

FAILURES = (ai.AgentRunError, ai.UserError, ai.FallbackExceptionGroup)

_FINAL = (
    ai.ModelRequestRejectedError,
    ai.ModelQuotaExceededError,
    ai.ContentFilterError,
    ai.UserError,
)
_PASSING_STATUSES = (408, 409, 429)
_TOO_LARGE = 413


def model_error(error: Exception, model: str) -> ModelError:
    causes = error.exceptions if isinstance(error, ExceptionGroup) else (error,)
    retry = any(map(_may_pass, causes))
    return ModelError(
        f"{model} failed: {'; '.join(map(str, causes))}",
        retry=retry,
        retry_after=max(getattr(cause, "retry_after", None) or 0 for cause in causes),
        overflow=not retry and any(map(_is_overflow, causes)),
    )


def _may_pass(error: Exception) -> bool:
    if isinstance(error, _FINAL):
        return False
    if isinstance(error, ai.ModelHTTPError) and not error.in_stream:
        return error.status_code in _PASSING_STATUSES or error.status_code >= 500
    return True


def _is_overflow(error: Exception) -> bool:
    too_large = isinstance(error, ai.ModelHTTPError) and error.status_code == _TOO_LARGE
    return too_large or isinstance(error, ai.ModelContextWindowExceededError)
