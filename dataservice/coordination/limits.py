"""The service's limits. The agent checks those that it can before it sends, and the service checks them all."""

from dataservice import arguments
from dataservice._protos import coordination_pb2 as pb
from dataservice.errors import InvalidArgument, ResourceExhausted

MAX_GROUPS = 1024
MAX_TASKS = 4096
MAX_BARRIERS = 1024
MAX_KEYS = 65_536
MAX_NAME_BYTES = 1024
MAX_VALUE_BYTES = 1 << 20
MAX_STORE_BYTES = 64 << 20
MAX_SERVICE_BYTES = 2 << 30
MAX_DEVICES_BYTES = 8192
MAX_SECONDS = 30 * 86_400


def seconds(name: str, value: float) -> float:
    if not 0 < arguments.real(name, value) <= MAX_SECONDS:
        raise InvalidArgument(
            f"{name} must be more than 0 and at most {MAX_SECONDS} seconds, not {value}. Every wait has a deadline"
        )
    return float(value)


def utf8_size(what: str, text: str) -> int:
    try:
        return len(arguments.text(what, text).encode())
    except UnicodeEncodeError as error:
        raise InvalidArgument(f"{what} is not valid Unicode: {error}") from None


def name(what: str, text: str) -> str:
    if not 0 < (size := utf8_size(what, text)) <= MAX_NAME_BYTES:
        raise InvalidArgument(f"{what} must have from 1 to {MAX_NAME_BYTES} bytes, not {size}")
    return text


def key(text: str) -> str:
    """The key as a path with no empty parts."""
    path = "/".join(filter(None, name("a key", text).split("/")))
    if not path:
        raise InvalidArgument(f"the key {text!r} has only slashes. Give a path such as 'dataset/id'")
    return path


def value_size(path: str, value: str | bytes) -> int:
    size = len(value) if isinstance(value, bytes) else utf8_size(f"the value of key {path!r}", value)
    if size > MAX_VALUE_BYTES:
        raise ResourceExhausted(
            f"the value of key {path!r} has {size} bytes, and the limit is {MAX_VALUE_BYTES}. "
            "Write it to a file, and store the path"
        )
    return size


def devices(message: pb.GroupTaskDevices) -> pb.GroupTaskDevices:
    if (size := message.ByteSize()) > MAX_DEVICES_BYTES:
        raise ResourceExhausted(
            f"the list of devices takes {size} bytes, and the limit is {MAX_DEVICES_BYTES}. Put details under a key"
        )
    return message
