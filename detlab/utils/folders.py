"""Output folders: new ones, and the lock that keeps two processes out of one."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from detlab.utils import ranks
from detlab.utils.errors import DetlabError


def new_folder(kind: str) -> Path:
    """Make the first of `runs/<kind>`, `runs/<kind>2`... that does not exist."""
    folders = (Path("runs", f"{kind}{number if number > 1 else ''}") for number in itertools.count(1))
    return next(folder for folder in folders if _make(folder))


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Make and hold a folder. The system lets go of the lock when the process ends, however it ends."""
    lock = FileLock(folder / ".lock", blocking=False)

    def acquire() -> None:
        _make(folder)
        try:
            lock.acquire()
        except Timeout:
            raise DetlabError(f"{folder} is in use by another process. Wait for it, or give another --out.") from None
        except OSError as error:
            raise DetlabError(f"{folder}: cannot be written: {error.strerror}.") from error

    ranks.on_first(acquire)
    try:
        yield
    finally:
        lock.release()


def _make(folder: Path) -> bool:
    """Make a folder, and tell whether it is new."""
    try:
        folder.mkdir(parents=True)
    except FileExistsError:
        return False
    except OSError as error:
        raise DetlabError(f"{folder}: cannot be made: {error.strerror}. Give another --out.") from error
    return True
