"""Searching a file that gpumon wrote."""

import io
import zipfile
import zlib
from pathlib import Path

import pyarrow.parquet as pq


def everything_in(name, content=None):
    """With all that is packed within it."""
    content = Path(name).read_bytes() if content is None else content
    if name.endswith(".gpumon"):
        with zipfile.ZipFile(io.BytesIO(content)) as packed:
            return "".join(everything_in(each, packed.read(each)) for each in packed.namelist())
    if name.endswith(".parquet"):
        return str(pq.read_table(io.BytesIO(content)).to_pydict())
    if name.endswith((".bin", ".curves")):
        content = zlib.decompress(content[1:])
    return content.decode()
