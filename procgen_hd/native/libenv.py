"""Where the engine is, and the option list that its C interface takes."""

import ctypes
import functools
import importlib.util
import os
from collections.abc import Mapping
from pathlib import Path

UINT8, INT32 = 1, 2  # libenv's type codes


@functools.cache
def engine_folder() -> Path:
    spec = importlib.util.find_spec("_procgen_hd_engine")
    if spec is None or spec.origin is None:
        raise ImportError("procgen_hd's compiled core is not installed: run `pip install -e .` in the checkout")
    return Path(spec.origin).parent


class Option(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char * 128),
        ("dtype", ctypes.c_int),
        ("count", ctypes.c_int),
        ("data", ctypes.c_char_p),
    )


def encode_options(options: Mapping[str, str | int | bool]) -> ctypes.Array[Option]:
    """With the art's folder added, and the engine's own thread pool off unless asked for."""
    items = []
    for name, value in {"resource_root": f"{engine_folder()}/assets/", "num_threads": 0, **options}.items():
        if isinstance(value, str | bool):
            data = os.fsencode(value) if isinstance(value, str) else bytes([value])
            items.append(Option(name.encode(), UINT8, len(data), data))
        else:
            items.append(Option(name.encode(), INT32, 1, bytes(ctypes.c_int32(value))))
    return (Option * len(items))(*items)
