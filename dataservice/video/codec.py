"""How packets are read and decoded. Building an index and reading by it must agree on that."""

from typing import Any

from dataservice.sources import media_container
from dataservice.video.index import NO_TIME

MAX_FRAMES_MOVED = 64
"""How far a frame's place among the packets can be from its place among the frames."""


def time_of(packet: Any) -> int:
    time: int | None = packet.dts if packet.pts is None else packet.pts
    return NO_TIME if time is None else time


def offset_of(packet: Any) -> int:
    return -1 if packet.pos is None else int(packet.pos)


def decoder_of(stream: Any) -> Any:
    """The stream's decoder, set to give the same pixels on every CPU and to report damage."""
    decoder = stream.codec_context
    options = {"flags": "+bitexact", "idct": "simple", "max_pixels": str(media_container.MAX_PIXELS)}
    if decoder.codec.canonical_name in ("hevc", "mjpeg"):  # the others mark a damaged frame as corrupt
        options["err_detect"] = "explode"
    decoder.options = options
    return decoder


def decode_numbered(decoder: Any, packet: Any, number: int) -> list[Any]:
    """The frames that are now ready. The `pts` of each is the number of the packet that it came from."""
    packet.pts = number
    packet.dts = None
    frames: list[Any] = decoder.decode(packet)
    return frames
