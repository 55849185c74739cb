"""All that everyrank needs to know. pyproject.toml publishes these two by entry point."""

from everyrank import Backend, Device

from simulated_device import load_backend, load_device

# Counting, selecting and synchronising are left to torch.accelerator.
DEVICE = Device(
    "sim",
    backend="simccl",
    load=load_device,
    describe=lambda: "simulated in host memory",
    visible=("SIM_VISIBLE_DEVICES",),
    automatic=False,  # Real hardware would leave this out, so that device="auto" finds it.
)

BACKEND = Backend(
    "simccl",
    devices=("sim",),
    load=load_backend,
    describe=lambda: "simulated over gloo",
    dtypes=("bool", "uint8", "int8", "int32", "int64", "float16", "bfloat16", "float32", "float64"),
)
