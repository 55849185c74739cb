"""Builds the extension against the installed torch, and against the UCC under $UCC_HOME."""

import os
from pathlib import Path

from setuptools import setup
from torch.utils.cpp_extension import BuildExtension, CppExtension

home = Path(os.environ.get("UCC_HOME", "/usr")).resolve()
if not (home / "include/ucc/api/ucc.h").is_file():
    raise SystemExit(f"{home} has no include/ucc/api/ucc.h. Set UCC_HOME to where UCC is installed.")

extension = CppExtension(
    "everyrank_ucc._native",
    sources=["csrc/backend.cpp", "csrc/team.cpp"],
    depends=sorted(map(str, Path("csrc").glob("*.hpp"))),
    include_dirs=[str(home / "include")],
    # Named by its path: with the folder on the search path, we would link to its copy of libstdc++ too.
    extra_objects=[str(home / "lib/libucc.so")],
    runtime_library_dirs=[str(home / "lib")],
    extra_compile_args=["-O1", "-g0"],
)
setup(ext_modules=[extension], cmdclass={"build_ext": BuildExtension})
