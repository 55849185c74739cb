"""A program that asks NVIDIA's driver how many cards it shows, and with `describe`, about the first."""

import ctypes
import json
import sys

_COMPUTE_MODE = 20


def main() -> None:
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        sys.exit("NVIDIA's driver (libcuda.so.1) is not installed")

    def call(name: str, *arguments: object) -> None:
        if status := driver[name](*arguments):
            text = ctypes.c_char_p(b"")
            driver.cuGetErrorString(status, ctypes.byref(text))
            sys.exit(f"the driver's {name} failed with error {status} ({(text.value or b'').decode()})")

    count, device, mode = (ctypes.c_int() for _ in range(3))
    context, free, total = ctypes.c_void_p(), ctypes.c_size_t(), ctypes.c_size_t()
    call("cuInit", 0)
    call("cuDeviceGetCount", ctypes.byref(count))
    if not count.value:
        sys.exit("the driver shows none")
    if "describe" in sys.argv:
        call("cuDeviceGet", ctypes.byref(device), 0)
        call("cuDeviceGetAttribute", ctypes.byref(mode), _COMPUTE_MODE, device)
        call("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
        call("cuCtxSetCurrent", context)
        call("cuMemGetInfo_v2", ctypes.byref(free), ctypes.byref(total))
    print(json.dumps({"count": count.value, "exclusive": bool(mode.value), "free": free.value}))


if __name__ == "__main__":
    main()
