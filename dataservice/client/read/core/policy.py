"""What a `StreamReader` needs to know of the way in which a stream is read."""

from typing import Protocol

from dataservice._protos import dispatcher_pb2 as pb
from dataservice._protos import types_pb2
from dataservice._protos.worker_pb2 import GetElementRequest
from dataservice.client.read.core.commands import Command
from dataservice.client.read.core.frames import ReceivedFrame
from dataservice.dataset.primitives.addresses import Address
from dataservice.dataset.primitives.inputs import Chunk


class ReadPolicy(Protocol):
    address: Address
    is_shared: bool
    """Whether the dispatcher chooses the session, so that other clients can subscribe to it too."""
    cursor: int
    """The lowest wanted split that the current session has not brought."""
    needed: int
    """The lowest wanted split that no session has brought."""
    split_count: int | None
    """Known once the workers have leased every split."""

    @property
    def wants_frames(self) -> bool:
        """False while there is no reason to join a session."""

    @property
    def takes_any_order(self) -> bool:
        """Whether a frame past the cursor may be used now."""

    @property
    def has_failed(self) -> bool:
        """Whether a chunk has ended in an error. Nothing after that is read, and no cursor lies there."""

    @property
    def has_all(self) -> bool:
        """Whether every wanted split has been used."""

    def is_due(self, now: float) -> bool:
        """Whether `tick` has something to do."""

    def tick(self, now: float, commands: list[Command]) -> None: ...

    def start(self) -> types_pb2.Start:
        """Where the earlier stages start in a new session."""

    def describe(self, subscribe: GetElementRequest.Subscribe) -> None:
        """Adds which splits and elements this client wants."""

    def take_update(self) -> GetElementRequest | None:
        """What the workers must be told, if the wanted splits have changed since the last call."""

    def on_joined(self, answer: pb.JoinSessionResponse) -> None: ...

    def on_end(self, split_count: int, records: bytes) -> None:
        """A worker has heard that every split is leased."""

    def on_session_ended(self) -> None:
        """Prepares to go on in another session."""

    def use(self, frame: ReceivedFrame, now: float, commands: list[Command]) -> list[Chunk]:
        """Takes a frame that ends past the cursor. Returns those of its chunks that are new."""

    def finish(self) -> None:
        """After the last chunk has been passed on."""
