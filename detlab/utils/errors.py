"""The errors that users see as one message, with no traceback."""

from collections.abc import Iterable
from difflib import get_close_matches


class DetlabError(Exception):
    """A mistake in what the user gave. The message names the file, the place and the remedy."""


class DivergedError(DetlabError):
    """Training kept producing non-finite numbers."""


class StoppedError(DetlabError):
    """A signal stopped the work, which was saved first."""

    def __init__(self, message: str, signal: int) -> None:
        super().__init__(message, signal)  # both, so that it can be pickled
        self.signal = signal

    def __str__(self) -> str:
        return self.args[0]


def suggest(word: object, choices: Iterable[str], *, most: int = 30) -> str:
    """Write the sentence that follows "unknown ...": the nearest choice, and all choices if they are few."""
    names = {name.lower(): name for name in choices}
    nearest = get_close_matches(str(word).lower(), names, n=1)
    sentences = [f"Did you mean '{names[nearest[0]]}'?"] if nearest else []
    if names and (len(names) <= most or not nearest):
        sentences.append(f"Choices: {', '.join(names.values())}.")
    return " ".join(sentences)
