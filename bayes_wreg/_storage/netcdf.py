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


class Arrays:
    """The variables of a file."""

    def __init__(self, variables: dict[str, xr.Variable] | None = None) -> None:
        self.variables = variables or {}

    def put(self, name: str, values: Any, *dims: str) -> str:
        """Store an array, and return its name. Axes beyond `dims` get dimensions of their own."""
        array = np.asarray(values)
        own = [f"{name}_axis{axis}" for axis in range(len(dims), array.ndim)]
        # The checksum turns a damaged number into an error. HDF5 has none for scalars, text and empty arrays.
        encoding = {"_FillValue": None, "fletcher32": bool(array.ndim and array.size) and array.dtype != object}
        stored = array.astype(np.int8) if array.dtype == bool else array
        self.variables[name] = xr.Variable([*dims, *own], stored, encoding=encoding)
        return name

    def get(self, name: str) -> Array | None:
        return self[name] if name in self.variables else None

    def __getitem__(self, name: str) -> Array:
        values = self.variables[name].values
        if values.dtype.kind not in "iuf":
            raise ValueError(f"{name} is not numeric")
        return values.astype(bool) if values.dtype == np.int8 else values


def write(path: Path, description: dict[str, Any], arrays: Arrays) -> None:
    """Write the file under another name, then rename it, so that `path` never holds a part of one."""
    target = path.resolve()
    old = target.stat() if target.exists() else None
    if not target.parent.is_dir() or (old and not stat.S_ISREG(old.st_mode)):
        raise InputError(Argument("path"), f" must name a file in a folder that exists, but is {str(path)!r}.")
    if old and not (old.st_mode & 0o222 and os.access(target, os.W_OK)):  # A rename would not ask.
        raise PermissionError(errno.EACCES, "The file is read-only. Make it writable, or choose another", str(path))
    attrs = {"format": FORMAT, "format_version": VERSION, "description": json.dumps(description, allow_nan=False)}
    image = io.BytesIO()  # HDF5 crashes the process after a write of its own fails, so it never sees the disk.
    with h5netcdf.File(image, "w") as store:  # Given a buffer, an older to_netcdf writes NetCDF-3, whatever the engine.
        xr.Dataset(arrays.variables, attrs=attrs).dump_to_store(xr.backends.H5NetCDFStore(store, mode="w"))
    partial = target.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        partial.touch(0o600 if old else 0o666)
        with partial.open("wb") as file:
            file.write(image.getbuffer())
            file.flush()
            os.fsync(file.fileno())
        if old:
            with contextlib.suppress(AttributeError, OSError):  # Windows has no owners, and only root gives files away.
                os.chown(partial, -1 if os.geteuid() else old.st_uid, old.st_gid)
            partial.chmod(stat.S_IMODE(old.st_mode))
        partial.replace(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), str(path)) from error
    finally:
        partial.unlink(missing_ok=True)


def read(path: Path) -> tuple[dict[str, Any], Arrays]:
    """The description and the arrays, all in memory."""
    foreign = InputError(
        f"{path} is not a saved fit.",
        cure="Give a file from Posterior.save or 'bayes-wreg fit --save'.",
        argument="path",
    )
    with path.open("rb") as file:
        if file.read(4) != b"\x89HDF":
            raise foreign
    try:
        with xr.open_dataset(path, engine="h5netcdf", decode_cf=False, phony_dims="sort") as dataset:
            attrs = dataset.attrs
            if str(attrs.get("format")) != FORMAT:
                raise foreign
            if (version := int(attrs["format_version"])) > VERSION:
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
