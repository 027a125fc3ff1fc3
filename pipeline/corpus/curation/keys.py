"""The keys of a text. Two texts that share one are duplicates."""

import hashlib
import string
import struct
import zlib

import numpy as np

# Two texts then share a band by a chance of 2% at Jaccard 0.5, 51% at 0.7, and 99.6% at 0.85.
BANDS, BAND_HASHES = 25, 10
GRAM_WORDS = 5
_BAND = struct.Struct("<QB6xB")
_WORD_BYTES = (string.ascii_letters + string.digits + "_").encode()
_ONLY_WORDS = bytes(byte if byte in _WORD_BYTES or byte > 127 else 32 for byte in range(256))
_MIXERS = np.frombuffer(hashlib.shake_128(b"keys").digest(8 * BAND_HASHES), "<u8") | np.uint64(1)


def keys_of(text: str, near: bool) -> list[bytes]:
    """16 bytes each. The first is of the whole text, and ends in 0. The bands end in 1."""
    data = text.encode()
    exact = hashlib.sha256(data).digest()[:15] + b"\0"
    words = data.translate(_ONLY_WORDS).split() if near else []
    if (count := len(words) - GRAM_WORDS + 1) < 1:
        return [exact]

    from rensa import RMinHash

    hashes = np.fromiter(map(zlib.crc32, words), np.uint64, len(words))
    grams = sum(hashes[at : at + count] * _MIXERS[at] for at in range(GRAM_WORDS))
    digests = RMinHash.digest_matrix_from_flat_token_hashes(
        grams, [0, count], BANDS * BAND_HASHES, 0
    )
    bands = np.array(digests.to_rows(), np.uint64).reshape(BANDS, BAND_HASHES) @ _MIXERS
    return [exact, *(_BAND.pack(band, index, 1) for index, band in enumerate(bands.tolist()))]
