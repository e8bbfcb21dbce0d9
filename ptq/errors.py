class PtqError(Exception):
    """A problem the user can mend. The message names the cause and the remedy."""


def first_line(error: BaseException) -> str:
    """Enough of another library's error to quote in a message of ours."""
    return (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")[:200]
