"""One group's keys and values."""

from dataservice._protos import coordination_pb2 as pb
from dataservice.coordination import limits
from dataservice.coordination.call import Call
from dataservice.errors import DeadlineExceeded, FailedPrecondition, ResourceExhausted


class Store:
    def __init__(self, group: str) -> None:
        self._group = group
        self._replies: dict[str, pb.CoordinationReply] = {}
        self._sizes: dict[str, int] = {}
        self.size = 0
        self._waiting: dict[Call, str] = {}

    def insert(self, key: str, value: pb.StoredValue, overwrite: bool, elsewhere: int) -> None:
        """`elsewhere` is the bytes that the service's other groups hold."""
        key = limits.key(key)
        size = len(key.encode()) + limits.value_size(key, value.text or value.data)
        if key in self._replies and not overwrite:
            raise FailedPrecondition(
                f"group {self._group!r} already has the key {key!r}. Delete it first, or pass overwrite=True"
            )
        total = self.size - self._sizes.get(key, 0) + size
        if total > limits.MAX_STORE_BYTES or (key not in self._replies and len(self._replies) >= limits.MAX_KEYS):
            raise ResourceExhausted(
                f"group {self._group!r} has no room for the key {key!r}: it may hold {limits.MAX_KEYS} keys and "
                f"{limits.MAX_STORE_BYTES} bytes. Delete the keys that are no longer needed"
            )
        if total + elsewhere > limits.MAX_SERVICE_BYTES:
            raise ResourceExhausted(
                f"the service has no room for the key {key!r}: all its groups together may hold "
                f"{limits.MAX_SERVICE_BYTES} bytes. Delete the keys that are no longer needed"
            )
        self._replies[key] = pb.CoordinationReply(value=value)
        self._sizes[key] = size
        self.size = total
        for call in [call for call, wanted in self._waiting.items() if wanted == key]:
            call.answer(self._replies[key])

    def get(self, key: str, call: Call) -> None:
        key = limits.key(key)
        if key in self._replies:
            call.answer(self._replies[key])
            return
        call.wait_in(self._waiting, key)
        call.on_timeout = lambda: call.answer(
            DeadlineExceeded(f"no task of group {self._group!r} inserted the key {key!r} within {call.timeout:g} s")
        )

    def delete(self, key: str) -> None:
        """Also every key below it."""
        key = limits.key(key)
        below = f"{key}/"
        for found in [found for found in self._replies if found == key or found.startswith(below)]:
            del self._replies[found]
            self.size -= self._sizes.pop(found)
