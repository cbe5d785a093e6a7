"""Voxel data from a byte stream, with its length and checksum verified."""

import io

import numpy as np

_CHUNK_BYTES = 2**20  # GzipFile.readinto allocates a temporary of the requested size


def read_array(stream: io.BufferedIOBase, size: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Read an array, then the rest of the stream, at whose end gzip verifies its checksum.

    Args:
        stream: Positioned at the first voxel.
        size: The image size in (x, y, z) order; x varies fastest in the stream.
        dtype: The stored type, with its byte order.

    Returns:
        A (z, y, x) array in native byte order.

    Raises:
        EOFError: If the stream is too short.
    """
    array = np.empty(size[::-1], dtype.newbyteorder("="))
    buffer = array.reshape(-1).view(np.uint8).data
    offset = 0
    while offset < array.nbytes:
        if not (byte_count := stream.readinto(buffer[offset : offset + _CHUNK_BYTES])):
            raise EOFError(f"found {offset:,} of {array.nbytes:,} bytes of voxel data")
        offset += byte_count
    while stream.read(_CHUNK_BYTES):
        pass
    return array if dtype.isnative else array.byteswap(inplace=True)
