"""Reads a zip archive as the one data file that it holds."""

import contextlib
import re
import zipfile
import zlib
from collections.abc import Iterator

from dataservice.errors import DataLoss, DataServiceError, InvalidArgument
from dataservice.sources.seekable import Seekable, Stored

_DOCUMENTATION = re.compile(r"(readme|licen[cs]e|copying|notice)(\.txt)?$|.*\.(md|rst|cff|pdf|html?|docx?)$", re.I)
_SPREADSHEET_MEMBERS = {"xl/workbook.xml", "xl/workbook.bin", "content.xml"}
_ENCRYPTED_FLAG = 1
_NAMES_SHOWN = 5

# zipfile bounds the output of a read only for the first two methods. For the others, it bounds the input.
_READ_BYTES = {
    zipfile.ZIP_STORED: 1 << 20,
    zipfile.ZIP_DEFLATED: 1 << 20,
    zipfile.ZIP_BZIP2: 4096,
    zipfile.ZIP_LZMA: 4096,
}


def contents(stored: Stored, usual_name: str) -> Iterator[bytes]:
    """The bytes of the archive's data file, in chunks. Its checksum is verified at the end.

    Args:
        stored: The archive.
        usual_name: A pattern for the names of the format's files. It chooses among several members.
    """
    stored.expect(0, 0)  # the list of members lies at the end
    with _reporting_damage(), zipfile.ZipFile(Seekable(stored, stored.file.size)) as archive:
        member = _data_member(archive.infolist(), usual_name, stored.file.name)
        if member is None:
            return
        _require_readable(member, stored.file.name)
        stored.expect(member.header_offset, member.header_offset + member.compress_size)
        with archive.open(member) as stream:
            while chunk := stream.read1(_READ_BYTES[member.compress_type]):  # type: ignore[attr-defined]
                yield chunk


def _data_member(members: list[zipfile.ZipInfo], usual_name: str, name: str) -> zipfile.ZipInfo | None:
    """None for an archive without files."""
    if any(member.filename in _SPREADSHEET_MEMBERS for member in members):
        raise InvalidArgument(f"{name} is a spreadsheet, such as .xlsx or .ods. Save its sheet as a CSV file")
    files = [member for member in members if _is_visible_file(member)]
    data = [member for member in files if not is_documentation(_base_name(member))] or files
    chosen = [member for member in data if re.search(usual_name, _base_name(member), re.I)] or data
    if len(chosen) > 1:
        shown = ", ".join(repr(member.filename) for member in chosen[:_NAMES_SHOWN])
        raise InvalidArgument(
            f"{name} is a zip archive of {len(chosen):,} data files, such as {shown}. An archive is read only if it "
            "holds one. Unpack it, and give the paths of the files that you want"
        )
    return chosen[0] if chosen else None


def is_documentation(base_name: str) -> bool:
    """Whether it is the name of a file that comes with a data set, such as a README or a licence."""
    return _DOCUMENTATION.match(base_name) is not None


def _base_name(member: zipfile.ZipInfo) -> str:
    return member.filename.rpartition("/")[2]


def _is_visible_file(member: zipfile.ZipInfo) -> bool:
    """Folders have no base name. The rest is what macOS, Spark and version control add."""
    *folders, base_name = member.filename.split("/")
    in_hidden_folder = any(folder == "__MACOSX" or re.match(r"\.[^.]", folder) for folder in folders)
    return bool(base_name) and not base_name.startswith(".") and base_name != "_SUCCESS" and not in_hidden_folder


def _require_readable(member: zipfile.ZipInfo, name: str) -> None:
    if member.flag_bits & _ENCRYPTED_FLAG:
        raise InvalidArgument(f"{name} is a zip archive with a password. Unpack it first")
    if member.compress_type not in _READ_BYTES:
        raise InvalidArgument(
            f"{name} is a zip archive that uses compression method {member.compress_type}, which Python cannot read. "
            "Unpack it first"
        )


@contextlib.contextmanager
def _reporting_damage() -> Iterator[None]:
    """Tells damage, for which zipfile raises many types, from a failure to read the stored file."""
    try:
        yield
    except DataServiceError:
        raise
    except Exception as error:
        for cause in (error, error.__context__):  # zipfile turns an OSError into BadZipFile
            if isinstance(cause, OSError) and (isinstance(cause, DataServiceError) or cause.errno):
                raise cause from None
        if not _is_damage(error):
            raise
        reason = str(error) or "it ends early"
        raise DataLoss(f"its zip archive is damaged or truncated ({reason}), so the rest cannot be read") from None


def _is_damage(error: Exception) -> bool:
    kinds = (zipfile.BadZipFile, zlib.error, EOFError, OSError, ValueError, OverflowError, NotImplementedError)
    return isinstance(error, kinds) or type(error).__name__ == "LZMAError"  # a Python may be built without lzma
