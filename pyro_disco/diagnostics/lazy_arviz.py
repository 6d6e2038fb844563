"""Import ArviZ when it is first needed, since that takes seconds."""

from typing import Any


def import_arviz() -> Any:
    try:
        import arviz
    except OSError as error:
        raise OSError(
            f"ArviZ writes to your cache folder when it is imported, and could not ({error}). Set "
            "the environment variable XDG_CACHE_HOME (on macOS, HOME) to a folder that you can "
            "write to, and try again."
        ) from error
    return arviz
