"""A disk cache of machine code, so that later processes skip compilation.

An entry's name is a hash of its inputs and of the compiler's source files, so it cannot be stale.
If the cache is unreadable, unwritable or untrusted, the code is compiled.
"""

import os
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from hashlib import sha256
from pathlib import Path

from platformdirs import user_cache_path

from ..load_time import LOAD_TIME

SOURCE_DIRECTORIES = [Path(__file__).parents[1] / name for name in ("compiler", "cpu")]
MAX_ENTRIES = 1000  # of about 50 kB each
CHECKSUM_BYTES = sha256().digest_size


def load_or_build(key: str, build: Callable[[], bytes]) -> bytes:
    """Return the cached result of `build`. `key` must describe every input of the compiler."""
    directory, source_hash = _get_private_directory(), hash_source_files()
    if directory is None or source_hash is None:
        return build()
    path = directory / f"{sha256(source_hash + key.encode()).hexdigest()}.code"
    with suppress(OSError):
        entry = path.read_bytes()
        if entry[:CHECKSUM_BYTES] == _compute_checksum(path, code := entry[CHECKSUM_BYTES:]):
            return code
    code = build()
    with suppress(OSError):
        temporary_path = directory / f"{os.urandom(16).hex()}.code"
        temporary_path.write_bytes(_compute_checksum(path, code) + code)
        temporary_path.replace(path)
        _evict_oldest(directory)
    return code


@cache
def hash_source_files() -> bytes | None:
    """Return None if the compiler has no source files, or if one changed after it was loaded."""
    paths = sorted(path for directory in SOURCE_DIRECTORIES for path in directory.glob("*.py"))
    with suppress(OSError):
        digests = [sha256(path.read_bytes()).digest() for path in paths]
        if paths and all(path.stat().st_ctime < LOAD_TIME for path in paths):
            return sha256(b"".join(digests)).digest()
    return None


def _get_private_directory() -> Path | None:
    """Return the cache directory, or None if other users can write to it: entries are executed."""
    override = os.environ.get("ANN_CACHE")
    if override == "":
        return None
    try:
        root = Path(override).expanduser() if override else user_cache_path("ann")
        directory = root / "compiled"
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        stat = directory.stat()
    # RuntimeError: no home directory
    except (OSError, RuntimeError):
        return None
    is_untrusted = hasattr(os, "getuid") and (stat.st_uid != os.getuid() or stat.st_mode & 0o022)
    return None if is_untrusted else directory


def _compute_checksum(path: Path, code: bytes) -> bytes:
    return sha256(path.name.encode() + code).digest()


def _evict_oldest(directory: Path) -> None:
    paths = list(directory.glob("*.code"))
    if len(paths) > MAX_ENTRIES:
        for path in sorted(paths, key=os.path.getmtime)[: len(paths) - MAX_ENTRIES // 2]:
            path.unlink(missing_ok=True)
