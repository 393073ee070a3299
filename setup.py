"""The compiled inner loops. All are optional: the package also runs without them."""

from glob import glob

from setuptools import Extension, setup


def extension(name: str, folder: str, libraries: list[str]) -> Extension:
    return Extension(
        name,
        sorted(glob(f"{folder}/*.c")),
        depends=sorted(glob(f"{folder}/*.h")),
        libraries=libraries,
        # A fused multiply-add rounds otherwise than Python, and could move a random box.
        extra_compile_args=["-O3", "-std=gnu11", "-fvisibility=hidden", "-ffp-contract=off"],
        optional=True,
    )


setup(
    ext_modules=[
        extension("wds_tfrec.format._core", "wds_tfrec/format/native", []),
        extension("wds_tfrec.images._jpeg", "wds_tfrec/images/native", ["jpeg", "m"]),
        extension("wds_tfrec.packing._loops", "wds_tfrec/packing/native", []),
    ]
)
