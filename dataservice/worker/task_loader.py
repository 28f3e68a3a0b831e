"""Fetches the dataset of each new task, and gives datasets back to a dispatcher that has lost them."""

import contextlib
import random
import threading
import weakref

from dataservice._protos import dispatcher_pb2 as pb
from dataservice._protos import types_pb2
from dataservice.errors import DataServiceError
from dataservice.rpc.channel import Channel
from dataservice.rpc.registration import fetch_secrets, register
from dataservice.wire.blobs import BlobFile, BlobWriter, StoredBlob
from dataservice.wire.definition import PackedDataset
from dataservice.worker.core.task import TaskDescription
from dataservice.worker.task_files import TaskFiles

CALL_SECONDS = 20.0

_RESTORE_SECONDS = 0.5
_RESTORE_TRIES = 20


class TaskLoader:
    """Each method may wait for long, and several threads may call them at once."""

    def __init__(self, channel: Channel, stopped: threading.Event) -> None:
        self._channel = channel
        self._stopped = stopped
        self._blobs: weakref.WeakValueDictionary[str, BlobFile] = weakref.WeakValueDictionary()
        self._downloading = threading.Lock()

    def load(self, definition: pb.TaskDef, timeout_seconds: float) -> tuple[TaskDescription, TaskFiles]:
        request = pb.GetDatasetDefRequest(dataset_id=definition.dataset_id)
        dataset = self._channel.call("GetDatasetDef", request, types_pb2.DatasetDef, CALL_SECONDS)
        secrets = fetch_secrets(self._channel, definition.dataset_id, dataset, CALL_SECONDS)
        blobs = list(map(self._blob, dataset.blobs))
        return TaskDescription(definition, dataset, secrets, timeout_seconds), TaskFiles(blobs)

    def _blob(self, blob: types_pb2.Blob) -> BlobFile:
        file = self._blobs.get(blob.digest) or BlobFile.of_neighbour(blob)
        if file is None:
            with self._downloading:
                file = self._blobs[blob.digest] = self._blobs.get(blob.digest) or self._download(blob)
        return file

    def _download(self, blob: types_pb2.Blob) -> BlobFile:
        writer = BlobWriter(blob)
        with self._channel.translating():
            for chunk in self._channel.stream("GetBlob", blob, pb.BlobChunk):
                writer.write(chunk.data)
        return writer.finish()

    def register_again(self, description: TaskDescription, blobs: list[BlobFile]) -> None:
        """After a restart without a journal, since clients that read by id cannot register their datasets again."""
        dataset = types_pb2.DatasetDef()
        dataset.CopyFrom(description.dataset)
        for blob in dataset.blobs:
            blob.ClearField("local_path")
        sources = {blob.digest: StoredBlob(file, blob.size) for blob, file in zip(dataset.blobs, blobs, strict=True)}
        packed = PackedDataset(dataset, sources, description.secrets)
        for _ in range(_RESTORE_TRIES):
            if self._stopped.wait(random.random() * _RESTORE_SECONDS):  # so that one worker does it for all
                return
            with contextlib.suppress(DataServiceError):
                register(self._channel, packed, False, CALL_SECONDS)
                return
