"""The optional C core. With no compiler, the install goes on without it."""

import sys
from glob import glob

from setuptools import Extension, setup

setup(
    ext_modules=[
        Extension(
            "steptally.core._compiled",
            sources=sorted(glob("src/steptally/core/c/*.c")),
            depends=glob("src/steptally/core/c/*.h"),
            extra_compile_args=["-std=c11", "-O3", *["-fno-plt"] * (sys.platform == "linux")],
            optional=True,
            py_limited_api=True,
        )
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
