"""Packs a plan to be sent: an outline, a small pickle of the code, blobs that hold its arrays, and its secrets."""

import contextvars
import ctypes
import hashlib
import io
import linecache
import mmap
import os
import pickle
import types
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import cloudpickle
import numpy as np
from numpy.typing import NDArray

from dataservice import moved_modules, pickling, tensors
from dataservice._native.memory import Buffer
from dataservice._protos import types_pb2
from dataservice.dataset.plan.code_walk import CodeWalk
from dataservice.dataset.plan.plan import Plan
from dataservice.errors import FailedPrecondition, InvalidArgument
from dataservice.redaction import SecretDict
from dataservice.wire import (
    environment,
    library_switches,
    lost_variables,
    main_script,
    module_settings,
    modules,
    pickle_errors,
    secret_parts,
)
from dataservice.wire.blobs import StoredBlob

_BLOB_FROM = 1024
_OWN_BLOB_FROM = 32 << 20  # so that datasets which share a large array share its blob
_LARGE_PICKLE = 64 << 20
_CHUNK_BYTES = 1 << 20
_SLOW_IMPORTS = {"torch"}
_CODE_BLOB = 0
_SMALL_ARRAYS_BLOB = 1

_blobs: contextvars.ContextVar[Sequence[Buffer]] = contextvars.ContextVar("blobs of the dataset being loaded")


@dataclass
class BlobSource:
    """Views of the user's arrays, which are not copied until they are sent."""

    parts: list[memoryview] = field(default_factory=list)
    size: int = 0

    def append(self, data: memoryview) -> int:
        padding = -self.size % 64
        self.parts += [memoryview(bytes(padding)), data] if padding else [data]
        self.size += padding + len(data)
        return self.size - len(data)

    def chunks(self) -> Iterator[bytes]:
        pending = bytearray()
        for part in self.parts:
            for start in range(0, len(part), _CHUNK_BYTES):
                pending += part[start : start + _CHUNK_BYTES]
                if len(pending) >= _CHUNK_BYTES:
                    yield bytes(pending)
                    pending.clear()
        yield bytes(pending)

    def describe(self) -> types_pb2.Blob:
        digest = hashlib.sha256()
        for part in self.parts:
            for start in range(0, len(part), _CHUNK_BYTES):  # Ctrl-C is seen only between calls
                digest.update(part[start : start + _CHUNK_BYTES])
        return types_pb2.Blob(digest=digest.hexdigest(), size=self.size)


@dataclass
class PackedDataset:
    definition: types_pb2.DatasetDef
    blobs: Mapping[str, BlobSource | StoredBlob]
    secrets: types_pb2.Secrets = field(repr=False)


def _span(array: NDArray[Any]) -> tuple[int, int]:
    """The lowest address that the array touches, and the bytes from there to its highest."""
    reaches = [(length - 1) * stride for length, stride in zip(array.shape, array.strides, strict=True)]
    below = sum(min(reach, 0) for reach in reaches)
    above = sum(max(reach, 0) for reach in reaches)
    return array.ctypes.data + below, above - below + array.itemsize


def _read_only_memmap(array: Any) -> Any:
    """The memmap that owns the array's memory, if other processes would see the same bytes in its file."""
    while hasattr(array, "base") and not isinstance(array.base, mmap.mmap):
        array = array.base
    usable = isinstance(array, np.memmap) and array.mode == "r" and array.filename and os.path.isfile(array.filename)
    return array if usable else None


def _view_of_blob(number: int, offset: int, layout: tuple[Any, ...]) -> NDArray[Any]:
    shape, dtype, strides, writable = layout
    array: NDArray[Any] = np.ndarray(shape, dtype, memoryview(_blobs.get()[number]), offset, strides)
    array.flags.writeable = writable
    return array


def _view_of_file(path: str, size: int, offset: int, layout: tuple[Any, ...], kind: Any) -> NDArray[Any]:
    if os.path.getsize(path) != size:
        raise FailedPrecondition(f"the memmap {path} had {size} bytes, and now has {os.path.getsize(path)}")
    shape, dtype, strides, _ = layout
    return np.ndarray(shape, dtype, np.memmap(path, mode="r"), offset, strides).view(kind)  # type: ignore[no-any-return]


class _DatasetPickler(pickling.CodePickler):
    """With `outer`, it makes a pickle that lies within that pickler's, and shares its blobs and secrets."""

    def __init__(self, outer: "_DatasetPickler | None" = None) -> None:
        self.file = io.BytesIO()
        super().__init__(self.file, protocol=5)
        self.blobs: list[BlobSource] = outer.blobs if outer else [BlobSource(), BlobSource()]
        self.secrets: secret_parts.Finder = outer.secrets if outer else secret_parts.Finder()
        self.classes: dict[str, type] = {}
        self.lines: dict[str, Any] = {}
        self.of_main_script: list[Any] = []
        self.packages: set[str] = set()
        """The top-level packages of the objects that it has met."""

    def dump_setting(self, value: Any) -> module_settings.Pickled | None:
        inner = _DatasetPickler(self)
        blob_bytes = sum(blob.size for blob in self.blobs)
        try:
            inner.dump(value)
        except Exception:
            return None
        self.classes |= inner.classes
        return module_settings.Pickled(inner.file.getvalue(), blob_bytes == sum(blob.size for blob in self.blobs))

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        self.packages.add(str(kind.__module__).partition(".")[0])
        if kind in (np.ndarray, np.memmap) and value.nbytes >= _BLOB_FROM and not value.dtype.hasobject:
            return self._reduce_array(value)
        if kind is SecretDict or value is os.environ:
            return self._reduce_secret(value)
        if tensors.is_plain_tensor(value):
            return tensors.from_array, tensors.as_array(value)
        reduced = super().reducer_override(value)
        if (kind is types.FunctionType or isinstance(value, type)) and main_script.is_defined_there(value):
            self.of_main_script.append(value)
        if reduced is not NotImplemented and isinstance(value, type):
            self.classes[pickling.token_of(value)] = value
        elif reduced is not NotImplemented and kind is types.FunctionType:
            file = value.__code__.co_filename
            if file in linecache.cache and not os.path.exists(file):  # a notebook's cell
                self.lines[file] = linecache.getlines(file)
        return reduced

    def _reduce_secret(self, value: Mapping[Any, Any]) -> Any:
        """Gives the value a pickle of its own, which can be cut out whole, whatever objects it holds."""
        pickled = cloudpickle.dumps(value)
        self.secrets.add_pickle(pickled, options=None if value is os.environ else value)
        return pickle.loads, (pickled,)

    def _reduce_array(self, array: NDArray[Any]) -> Any:
        mapped = _read_only_memmap(array)
        writable = array.flags.writeable
        if mapped is not None:
            path = os.path.abspath(mapped.filename)
            offset = mapped.offset + array.ctypes.data - mapped.ctypes.data
            layout = array.shape, array.dtype, array.strides, writable
            return _view_of_file, (path, os.path.getsize(path), offset, layout, type(array))
        # A sliding window travels as the bytes under it, and a sparse view without the bytes between.
        if _span(array)[1] > array.nbytes:
            array = np.array(array)
        low, size = _span(array)
        memory: Any = (ctypes.c_char * size).from_address(low)
        memory.owner = array
        if size >= _OWN_BLOB_FROM:
            self.blobs.append(BlobSource())
        number = len(self.blobs) - 1 if size >= _OWN_BLOB_FROM else _SMALL_ARRAYS_BLOB
        offset = self.blobs[number].append(memoryview(memory).cast("B")) + array.ctypes.data - low
        return _view_of_blob, (number, offset, (array.shape, array.dtype, array.strides, writable))


def _pickled_size(value: Any) -> int | None:
    pickler = _DatasetPickler()
    try:
        pickler.dump(value)
    except Exception:
        return None
    return pickler.file.tell()


def pack(plan: Plan, with_variables: bool = False, like: PackedDataset | None = None) -> PackedDataset:
    """With `like`, it keeps that one's modules: the program still runs those, whatever has been edited since."""
    main_script.send_by_value()
    pickler = _DatasetPickler()
    walk = CodeWalk({f"step {step.number}": step.code for step in plan.steps}, enters_pipelines=True)
    captured = module_settings.Capture(walk, pickler.dump_setting)
    pickler.secrets.add_values(captured.secret_values)
    pickler.dump((library_switches.capture(), list(map(tuple, captured.settings))))
    try:
        pickler.dump([step.code for step in plan.steps])
    except Exception as error:
        step = next((step for step in plan.steps if _pickled_size(step.code) is None), plan.steps[-1])
        blamed = pickle_errors.describe(step.code, lambda part: _pickled_size(part) is None)
        raise InvalidArgument(
            f"{step.label} cannot be sent to workers, because this cannot be pickled: {blamed} ({error}). "
            "Create it on the worker instead, with setup= or on first use"
        ) from error
    if (size := pickler.file.tell()) > _LARGE_PICKLE:
        _warn_of_size(plan, size)
    pickler.dump((dict(pickler.classes), pickler.lines))
    first_states = [stage.held.first_states() for stage in plan.stages]
    pickler.dump((first_states, main_script.path(), list(pickler.of_main_script), library_switches.capture_filters()))
    code, code_cuts = pickler.secrets.cut_code(pickler.file.getvalue())
    pickler.blobs[_CODE_BLOB].append(memoryview(code))
    names = [blob.describe() for blob in pickler.blobs]
    blobs: dict[str, BlobSource | StoredBlob] = {n.digest: blob for n, blob in zip(names, pickler.blobs, strict=True)}
    if like is None:
        surroundings, text = environment.capture(with_variables)
        surroundings.flags.extend(library_switches.interpreter_flags())
        surroundings.libraries.extend(sorted(_SLOW_IMPORTS & (walk.libraries | pickler.packages)))
        secrets = environment.capture_variables() if with_variables else types_pb2.Secrets()
        text, source_cuts = pickler.secrets.cut_sources(text, code_cuts)
        secrets.source_cuts.extend(source_cuts)
        sources = BlobSource([memoryview(text)], len(text))
        names.append(sources.describe())
        blobs[names[-1].digest] = sources
    else:
        surroundings = like.definition.environment
        secrets = types_pb2.Secrets()
        secrets.CopyFrom(like.secrets)
        secrets.ClearField("code_cuts")
        secrets.ClearField("settings")
        names.append(like.definition.blobs[-1])
        blobs[names[-1].digest] = like.blobs[names[-1].digest]
    secrets.code_cuts.extend(code_cuts)
    secrets.settings.extend(captured.secret_pickles)
    secret_parts.assign_id(secrets)
    definition = types_pb2.DatasetDef(
        outline=plan.outline, blobs=names, environment=surroundings, secrets_id=secrets.id, has_settings=True
    )
    return PackedDataset(definition, blobs, secrets)


def pack_forked(plan: Plan, template: str) -> PackedDataset:
    """For a dataset whose code is in a fork of the program. `template` is the name of that fork's socket."""
    return PackedDataset(types_pb2.DatasetDef(outline=plan.outline, template=template), {}, types_pb2.Secrets())


def pack_to_register(plan: Plan, with_variables: bool) -> PackedDataset:
    """For a dataset that may outlive its program. Unless it has cuts, it may be able to run without its secrets."""
    packed = pack(plan, with_variables)
    if packed.secrets.id and not packed.secrets.code_cuts and not packed.secrets.source_cuts:
        packed.definition.variable_checksums.SetInParent()
        if with_variables:
            packed.definition.variable_checksums.CopyFrom(lost_variables.checksums_of(packed.secrets))
    return packed


def _warn_of_size(plan: Plan, size: int) -> None:
    step = max(plan.steps, key=lambda step: _pickled_size(step.code) or 0)
    blamed = pickle_errors.describe(step.code, lambda part: (_pickled_size(part) or 0) > size // 2)
    warnings.warn(
        f"{step.label} brings a pickle of {size / 1e6:,.0f} MB, of which each executor may come to hold a copy: "
        f"{blamed}. NumPy arrays and read-only memmaps are held once per host",
        stacklevel=5,
    )


def unpack(definition: types_pb2.DatasetDef, blobs: Sequence[Buffer], secrets: types_pb2.Secrets) -> Plan:
    """Runs user code, in a template or an executor. The blobs must be private copies, since secrets go into them."""
    environment.use_variables(definition, secrets)
    environment.enter(definition.environment)
    secret_parts.restore(memoryview(blobs[_CODE_BLOB]), secrets.code_cuts)
    secret_parts.restore(memoryview(blobs[-1]), secrets.source_cuts)
    if definition.environment.has_sources:
        modules.install(memoryview(blobs[-1]))
    token = _blobs.set(blobs)
    try:
        return _load_plan(definition, secrets, moved_modules.Unpickler(io.BytesIO(blobs[_CODE_BLOB])))
    finally:
        _blobs.reset(token)


def _load_plan(definition: types_pb2.DatasetDef, secrets: types_pb2.Secrets, unpickler: pickle.Unpickler) -> Plan:
    """The first blob holds several pickles. A dataset of the first release lacks the first and the last."""
    if definition.has_settings:
        switches, settings = unpickler.load()
        library_switches.apply(switches)
        module_settings.apply(
            [module_settings.Setting(*one) for one in settings], secrets.settings, _DatasetPickler().dump_setting
        )
    plan = Plan.from_outline(definition.outline, unpickler.load())
    classes, lines = unpickler.load()
    for name, kind in classes.items():
        pickling.remember(name, kind)
    for file, text in lines.items():
        linecache.cache[file] = (sum(map(len, text)), None, text, file)
    if definition.has_settings:
        first_states, script_path, of_main_script, filters = unpickler.load()
        for stage, states in zip(plan.stages, first_states, strict=True):
            stage.held.restore_first_states(states)
        main_script.install(script_path, of_main_script)
        library_switches.apply_filters(filters)
    return plan
