"""`.zip` and `.tar.*` files, unpacked once into the cache."""

import lzma
import shutil
import tarfile
import zipfile
import zlib
from functools import partial
from pathlib import Path, PurePosixPath

from tune_harness.cache import Cache
from tune_harness.data.digests import compute_file_digest, make_entry_key
from tune_harness.data.limits import MAX_ARCHIVE_MEMBERS, check_expansion, check_free_space
from tune_harness.data.sources.directory_tree import is_ignored_file
from tune_harness.errors import InputError
from tune_harness.messages import show_progress

TAR_SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tbz2", ".tar.xz", ".txz")
SUFFIXES = (".zip", *TAR_SUFFIXES)

_CORRUPTION_ERRORS = (
    *(zipfile.BadZipFile, tarfile.TarError, zlib.error, lzma.LZMAError),
    *(EOFError, RuntimeError, LookupError, UnicodeError, OSError),
)


def unpack_archive(file: Path, cache: Cache, name_encoding: str | None = None) -> Path:
    """Return the cache directory with the contents of `file`.

    Args:
        file: The archive.
        cache: Where it is unpacked, once.
        name_encoding: The encoding of a zip's names that are not marked as UTF-8. None means cp437.

    Raises:
        InputError: The archive is corrupt, unsafe, or over a limit.
    """
    key = make_entry_key("unpacked", compute_file_digest(file, cache), name_encoding)
    return cache.ensure_entry(key, partial(_unpack, file, name_encoding))


def _unpack(file: Path, name_encoding: str | None, directory: Path) -> None:
    shutil.rmtree(directory)
    directory.mkdir()
    try:
        if file.suffix.lower() == ".zip":
            _extract_zip(file, name_encoding, directory)
        else:
            _extract_tar(file, directory)
    except (InputError, *_CORRUPTION_ERRORS) as error:
        shutil.rmtree(directory)
        if isinstance(error, InputError):
            raise
        hint = ". Set data.encoding to the encoding of its names (cp437)." if isinstance(error, UnicodeError) else ""
        raise InputError(f"{file} can't be unpacked: {error}{hint}") from None


def _extract_zip(file: Path, name_encoding: str | None, directory: Path) -> None:
    with zipfile.ZipFile(file, metadata_encoding=name_encoding) as archive:
        members = archive.infolist()
        # zipfile never gives more bytes than a member declares.
        size = sum(member.file_size for member in members)
        _check_size(file, len(members), size)
        check_free_space(directory, size)
        with show_progress(f"Unpacking {file.name}", len(members)) as advance:
            for member in members:
                member.filename = member.filename.replace("\\", "/")
                if _should_extract(file, member.filename):
                    archive.extract(member, directory)
                advance(1)


def _extract_tar(file: Path, directory: Path) -> None:
    size = 0
    position = 0
    with (
        file.open("rb") as stream,
        tarfile.open(fileobj=stream) as archive,
        show_progress(f"Unpacking {file.name}, in bytes", file.stat().st_size) as advance,
    ):
        for count, member in enumerate(archive, 1):
            size += member.size
            _check_size(file, count, size)
            if _should_extract(file, member.name):
                # The filter refuses devices, and paths and links that lead out of the directory.
                archive.extract(member, directory, set_attrs=False, filter="data")
            advance(stream.tell() - position)
            position = stream.tell()


def _check_size(file: Path, member_count: int, size: int) -> None:
    check_expansion(file, size)
    if member_count > MAX_ARCHIVE_MEMBERS:
        raise InputError(f"{file} holds more than the limit of {MAX_ARCHIVE_MEMBERS:,} files. Unpack it first.")


def _should_extract(file: Path, name: str) -> bool:
    parts = PurePosixPath(name).parts
    if ".." in parts:
        raise InputError(f"{file} holds '{name}', which would be unpacked outside its directory.")
    return not any(map(is_ignored_file, parts))
