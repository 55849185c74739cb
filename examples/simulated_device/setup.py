from setuptools import setup
from torch.utils.cpp_extension import BuildExtension, CppExtension

setup(
    ext_modules=[
        CppExtension(
            "simulated_device._C",
            ["csrc/device.cpp", "csrc/backend.cpp"],
            depends=["csrc/device.h"],
            # Nearly all of the build is torch's headers, and the work at run time is torch's CPU kernels.
            extra_compile_args=["-O0", "-g0"],
        )
    ],
    cmdclass={"build_ext": BuildExtension},
)
