"""Writes record files by other means than those that read them."""

import gzip
import io
import struct
import tarfile
import zlib

import zstandard
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

from dataservice._native.link import crc32c

COMPRESSORS = {"gzip": gzip.compress, "zlib": zlib.compress, "zstd": zstandard.compress}


def tfrecord(payloads):
    def checked(data):
        crc = crc32c(data)
        return data + struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)

    return b"".join(checked(struct.pack("<Q", len(payload))) + checked(payload) for payload in payloads)


def tar(members, format=tarfile.USTAR_FORMAT):
    """Of pairs (name, bytes), and of TarInfo objects without data."""
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w", format=format) as archive:
        for member in members:
            if isinstance(member, tarfile.TarInfo):
                archive.addfile(member)
            else:
                info = tarfile.TarInfo(member[0])
                info.size = len(member[1])
                archive.addfile(info, io.BytesIO(member[1]))
    return file.getvalue()


def _sequence_example(packed):
    """Map entries are plain messages here, which keep their unknown fields."""
    field = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="example.proto", syntax="proto3")
    messages = {
        "BytesList": [("value", field.TYPE_BYTES, True)],
        "FloatList": [("value", field.TYPE_FLOAT, True)],
        "Int64List": [("value", field.TYPE_INT64, True)],
        "Feature": [(f"{kind.lower()}_list", f"{kind}List", False) for kind in ("Bytes", "Float", "Int64")],
        "FeatureList": [("feature", "Feature", True)],
        "FeatureEntry": [("key", field.TYPE_STRING, False), ("value", "Feature", False)],
        "ListEntry": [("key", field.TYPE_STRING, False), ("value", "FeatureList", False)],
        "Features": [("feature", "FeatureEntry", True)],
        "FeatureLists": [("feature_list", "ListEntry", True)],
        "SequenceExample": [("context", "Features", False), ("feature_lists", "FeatureLists", False)],
    }
    for name, fields in messages.items():
        message = file.message_type.add(name=name)
        for number, (own, kind, repeated) in enumerate(fields, 1):
            added = message.field.add(name=own, number=number, label=field.LABEL_REPEATED if repeated else None)
            added.type, added.type_name = (field.TYPE_MESSAGE, f".{kind}") if isinstance(kind, str) else (kind, "")
            if not added.type_name:
                added.ClearField("type_name")
            if name in ("FloatList", "Int64List"):
                added.options.packed = packed
            if name == "Feature":
                added.oneof_index = 0
        if name == "Feature":
            message.oneof_decl.add(name="kind")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("SequenceExample"))


SequenceExample, _Unpacked = _sequence_example(True), _sequence_example(False)


def example(features, lists=None, packed=True):
    """Values are arrays of int64 or float32, or lists of bytes."""

    def fill(feature, values):
        if isinstance(values, list):
            feature.bytes_list.value.extend(values)
        else:
            (feature.float_list if values.dtype.kind == "f" else feature.int64_list).value.extend(values.tolist())
            (feature.float_list if values.dtype.kind == "f" else feature.int64_list).SetInParent()

    message = (SequenceExample if packed else _Unpacked)()
    for name, values in features.items():
        fill(message.context.feature.add(key=name).value, values)
    for name, steps in (lists or {}).items():
        entry = message.feature_lists.feature_list.add(key=name)
        for values in steps:
            fill(entry.value.feature.add(), values)
    return message.SerializeToString()
