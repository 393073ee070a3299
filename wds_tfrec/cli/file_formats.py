"""Names the files that a bytes value may hold, whose headers must not be taken for numbers."""

from __future__ import annotations

import contextlib
import re

from ..errors import ParseError
from ..format.example import feature_names

_SIGNATURES = {
    # Sound and video
    "WAV": rb"(?:RIFF|RIFX|RF64|BW64)....WAVE|riff\x2e\x91\xcf\x11",
    "AIFF": rb"FORM....AIF[FC]",
    "AU": rb"\.snd\0",
    "CAF": rb"caff\0\x01",
    "NIST SPHERE": rb"NIST_1A\n",
    "FLAC": rb"fLaC",
    "Ogg": rb"OggS\0",
    "MP3": rb"ID3[\x02-\x04]\0",
    "MPEG audio": rb"\xff[\xe2\xe3\xf0-\xf5\xf8-\xfd]",
    "AMR": rb"#!AMR",
    "MIDI": rb"MThd\0\0\0\x06",
    "AVI": rb"RIFF....AVI ",
    "AVIF or HEIF": rb"\0\0..ftyp(?:avi[fs]|hei[cx]|mif1)",
    "MP4": rb"\0\0..ftyp",
    "Matroska or WebM": rb"\x1a\x45\xdf\xa3",
    # Pictures that `Image` does not read, volumes and meshes
    "JPEG XL": rb"\0\0\0\x0cJXL ",
    "OpenEXR": rb"\x76\x2f\x31\x01",
    "Radiance HDR": rb"#\?(?:RADIANCE|RGBE)",
    "PFM": rb"PF\s+\d+\s+\d+\s",
    "QOI": rb"qoif",
    "Middlebury flow": rb"PIEH",
    "DICOM": rb".{128}DICM",
    "NIfTI": rb".{344}n[+i]1\0|....n[+i]2\0\r\n",
    "NRRD": rb"NRRD000",
    "FITS": rb"SIMPLE  =",
    "PLY": rb"ply\r?\nformat ",
    "glTF": rb"glTF[\x01\x02]\0",
    # Arrays and tables
    "NumPy": rb"\x93NUMPY",
    "safetensors": rb'....\0\0\0\0\{"',
    "pickle": rb"\x80[\x04\x05]\x95.{4}\0{4}|\x80[\x02\x03](?:c\w+[.\w]*\n|[\]}]q\0|\x8a\x0a)",
    "HDF5": rb"\x89HDF\r\n",
    "NetCDF": rb"CDF[\x01\x02\x05]",
    "MATLAB": rb"MATLAB \d",
    "Parquet": rb"PAR1",
    "Arrow": rb"ARROW1",
    "SQLite": rb"SQLite format 3",
    # Documents and archives
    "PDF": rb"%PDF-",
    "ZIP": rb"PK\x03\x04",
    "TAR": rb".{257}ustar",
    "gzip": rb"\x1f\x8b\x08[\0-\x1f]",
    "bzip2": rb"BZh[1-9]1AY&SY",
    "xz": rb"\xfd7zXZ\0",
    "Zstandard": rb"\x28\xb5\x2f\xfd",
    "LZ4": rb"\x04\x22\x4d\x18",
}
_NAMES = list(_SIGNATURES)
_ANY = re.compile(b"|".join(b"(%s)" % pattern for pattern in _SIGNATURES.values()), re.DOTALL)

# One array in some thousands starts like these, so they count only if most values do.
BY_CHANCE = {"MPEG audio", "tf.train.Example"}


def file_format(data: bytes | bytearray) -> str | None:
    if match := _ANY.match(data):
        return _NAMES[(match.lastindex or 0) - 1]
    with contextlib.suppress(ParseError):
        if data.startswith(b"\n") and feature_names(bytes(data)):
            return "tf.train.Example"
    return None
