"""Uploads a packed dataset to a dispatcher, and fetches a dataset's secrets."""

import itertools
from collections.abc import Iterator

from dataservice._protos import dispatcher_pb2 as pb
from dataservice._protos import types_pb2
from dataservice.errors import Internal
from dataservice.rpc.channel import Channel
from dataservice.wire.blobs import StoredBlob
from dataservice.wire.definition import BlobSource, PackedDataset

_registered_secrets: dict[str, types_pb2.Secrets] = {}
"""By id, for the datasets that this process has registered. A restarted dispatcher may need them again."""


def register(channel: Channel, packed: PackedDataset, transient: bool, timeout: float | None) -> str:
    """Uploads only the blobs that the dispatcher lacks."""
    request = pb.RegisterDatasetRequest(dataset=packed.definition, transient=transient, secrets=packed.secrets)
    for _ in range(3):  # a blob that it had may be dropped meanwhile
        response = channel.call("RegisterDataset", request, pb.RegisterDatasetResponse, timeout)
        if response.dataset_id:
            if packed.secrets.id and not transient:
                _registered_secrets[response.dataset_id] = packed.secrets
            return response.dataset_id
        for digest in response.missing_blobs:
            channel.call("PutBlob", _chunks(digest, packed.blobs[digest]), pb.Empty, None)
    raise Internal(f"the dispatcher at {channel.address} does not keep the blobs that it is sent")


def fetch_secrets(
    channel: Channel, dataset_id: str, definition: types_pb2.DatasetDef, timeout: float | None
) -> types_pb2.Secrets:
    """Empty if the dataset is to run without any. A process that has registered the dataset uses its own copy."""
    if not definition.secrets_id:
        return types_pb2.Secrets()
    if dataset_id in _registered_secrets:
        return _registered_secrets[dataset_id]
    return channel.call("GetSecrets", pb.GetSecretsRequest(dataset_id=dataset_id), types_pb2.Secrets, timeout)


def _chunks(digest: str, source: BlobSource | StoredBlob) -> Iterator[pb.BlobChunk]:
    first = pb.BlobChunk(blob=types_pb2.Blob(digest=digest, size=source.size))
    return itertools.chain([first], (pb.BlobChunk(data=data) for data in source.chunks()))
