"""The optional C core. With no compiler, the install goes on without it."""

import sys
import sysconfig
from glob import glob

from setuptools import Extension, setup

# Otherwise setuptools stops with a traceback about py_limited_api. The twin would not help.
if sysconfig.get_config_var("Py_GIL_DISABLED"):
    sys.exit(
        "steptally does not support free-threaded Python, and nor does orjson, which it needs. "
        "Install it on a CPython with the GIL, such as python3.14 in place of python3.14t."
    )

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
