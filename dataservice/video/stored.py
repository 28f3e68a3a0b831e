"""Gives the index of a local or remote video from this machine's index cache, and scans the file if it is not there."""

from collections.abc import Iterator

from dataservice.sources import media_container
from dataservice.sources.files import Files
from dataservice.sources.index_cache import Spans
from dataservice.sources.media_file import MediaFile
from dataservice.sources.record_index import RecordIndex
from dataservice.sources.storage import StoredFile
from dataservice.video import index, scan
from dataservice.video.index import VideoIndex


def as_media(stored: StoredFile) -> MediaFile:
    return MediaFile(stored.file.name, stored.file.size, stored.read)


def index_of(stored: StoredFile, files: Files) -> VideoIndex:
    def scanned() -> Iterator[Spans]:
        stored.expect(0, stored.file.size)
        yield scan.scan(as_media(stored)).to_spans()

    # Another release of FFmpeg may cut a stream into other packets.
    release = media_container.library().library_versions["libavformat"][0]
    return VideoIndex.from_spans(RecordIndex(stored, files, f"video {index.VERSION} {release}").get(scanned()))
