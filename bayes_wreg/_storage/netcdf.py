"""The file itself: named arrays and one JSON description, in NetCDF, with a format version."""

from __future__ import annotations

import contextlib
import errno
import io
import json
import os
import stat
import uuid
from pathlib import Path
from typing import Any

import h5netcdf
import numpy as np
import xarray as xr

from bayes_wreg._common import Array
from bayes_wreg._errors import Argument, InputError

FORMAT = "bayes_wreg posterior"
VERSION = 3

_HDF5_SIGNATURE = b"\x89HDF"
"""The first bytes of every NetCDF-4 file."""

_ANY_WRITE_PERMISSION = 0o222
_PRIVATE = 0o600
_DEFAULT_PERMISSIONS = 0o666


class Arrays:
    """The named arrays of a file. NetCDF has no booleans, so they are stored as int8, which nothing else uses."""

    def __init__(self, variables: dict[str, xr.Variable] | None = None) -> None:
        self.variables = variables or {}

    def put(self, name: str, values: Any, *dims: str) -> str:
        """Store an array, and return its name. Axes beyond `dims` get dimensions of their own."""
        array = np.asarray(values)
        further_dims = [f"{name}_axis{axis}" for axis in range(len(dims), array.ndim)]
        # The checksum turns a damaged number into an error. HDF5 has none for scalars, text and empty arrays.
        has_checksum = array.ndim > 0 and array.size > 0 and array.dtype != object
        encoding = {"_FillValue": None, "fletcher32": has_checksum}
        stored = array.astype(np.int8) if array.dtype == bool else array
        self.variables[name] = xr.Variable([*dims, *further_dims], stored, encoding=encoding)
        return name

    def get(self, name: str) -> Array | None:
        """The array of that name, or None if the file has none."""
        return self[name] if name in self.variables else None

    def __getitem__(self, name: str) -> Array:
        values = self.variables[name].values
        if values.dtype.kind not in "iuf":
            raise ValueError(f"{name} is not numeric")
        return values.astype(bool) if values.dtype == np.int8 else values


def write(path: Path, description: dict[str, Any], arrays: Arrays) -> None:
    """Save a description and its arrays. If that fails at any point, an older file at `path` is left as it was."""
    target = path.resolve()
    old = target.stat() if target.exists() else None
    if not target.parent.is_dir() or (old and not stat.S_ISREG(old.st_mode)):
        raise InputError(Argument("path"), f" must name a file in a folder that exists, but is {str(path)!r}.")
    # A rename would replace even a read-only file, so that is checked here.
    if old and not (old.st_mode & _ANY_WRITE_PERMISSION and os.access(target, os.W_OK)):
        raise PermissionError(errno.EACCES, "The file is read-only. Make it writable, or choose another", str(path))

    contents = _as_netcdf(description, arrays)
    try:
        _replace(target, contents, old)
    except OSError as error:  # The message must name the user's file, and not the temporary one.
        raise OSError(error.errno, error.strerror or str(error), str(path)) from error


def _as_netcdf(description: dict[str, Any], arrays: Arrays) -> memoryview:
    """The bytes of the file. HDF5 crashes the process after a write of its own fails, so it never sees the disk."""
    attrs = {"format": FORMAT, "format_version": VERSION, "description": json.dumps(description, allow_nan=False)}
    buffer = io.BytesIO()
    # Given a buffer, an older xarray's to_netcdf writes NetCDF-3, whatever the engine.
    with h5netcdf.File(buffer, "w") as store:
        xr.Dataset(arrays.variables, attrs=attrs).dump_to_store(xr.backends.H5NetCDFStore(store, mode="w"))
    return buffer.getbuffer()


def _replace(target: Path, contents: memoryview, old: os.stat_result | None) -> None:
    """Write under a temporary name and then rename, keeping the owner and permissions of any `old` file."""
    temporary = target.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        temporary.touch(_PRIVATE if old else _DEFAULT_PERMISSIONS)  # The old file may have been private.
        with temporary.open("wb") as file:
            file.write(contents)
            file.flush()
            os.fsync(file.fileno())
        if old:
            with contextlib.suppress(AttributeError, OSError):  # Windows has no owners.
                owner = old.st_uid if os.geteuid() == 0 else -1  # Only root may give a file away; −1 leaves it.
                os.chown(temporary, owner, old.st_gid)
            temporary.chmod(stat.S_IMODE(old.st_mode))
        temporary.replace(target)
    finally:
        temporary.unlink(missing_ok=True)


def read(path: Path) -> tuple[dict[str, Any], Arrays]:
    """Read a file's description and all its arrays into memory."""
    not_a_fit = InputError(
        f"{path} is not a saved fit.",
        cure="Give a file from Posterior.save or 'bayes-wreg fit --save'.",
        argument="path",
    )
    with path.open("rb") as file:
        if file.read(len(_HDF5_SIGNATURE)) != _HDF5_SIGNATURE:
            raise not_a_fit
    try:
        with xr.open_dataset(path, engine="h5netcdf", decode_cf=False, phony_dims="sort") as dataset:
            attrs = dataset.attrs
            if str(attrs.get("format")) != FORMAT:
                raise not_a_fit
            version = int(attrs["format_version"])
            if version > VERSION:
                raise InputError(
                    f"{path} has format version {version}, which is newer than the {VERSION} that this bayes-wreg "
                    "reads.",
                    cure="Upgrade it: pip install --upgrade bayes-wreg.",
                    argument="path",
                )
            return json.loads(attrs["description"]), Arrays(dict(dataset.load().variables))
    except InputError:
        raise
    except (OSError, ValueError, KeyError, TypeError, RuntimeError) as error:
        raise damaged(path, error) from error


def damaged(path: Path, error: Exception) -> InputError:
    """The error for a file of ours that cannot be used."""
    detail = f"it lacks {error}" if isinstance(error, KeyError) else str(error).rstrip(".")
    return InputError(
        f"{path} is truncated, damaged or altered ({detail}).",
        cure="Copy it again, or fit and save again.",
        argument="path",
    )
