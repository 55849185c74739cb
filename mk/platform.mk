# The simulated accelerator. Tests that need it skip until it is installed.

SIM_SOURCES := $(wildcard $(addprefix examples/simulated_device/,setup.py pyproject.toml csrc/* src/*/*.py))
SIM_READY := $(VENV)/.sim-ready

.PHONY: sim test-sim

sim: $(SIM_READY) ## build and install the simulated accelerator (needs a C++ compiler)

test-sim: $(SIM_READY) ## run one unchanged test file on the CPU and on the simulated accelerator
	$(VENV)/bin/python -m pytest examples/test_any_device.py --ranks-require --ranks-device cpu
	$(VENV)/bin/python -m pytest examples/test_any_device.py --ranks-require --ranks-device sim

# Without build isolation, so that it is compiled against the torch that will load it.
$(SIM_READY): $(SIM_SOURCES) $(READY)
	rm -rf examples/simulated_device/build
	$(VENV)/bin/python -m pip install --quiet --no-build-isolation --no-deps ./examples/simulated_device
	touch $@

ifneq ($(shell command -v $(CXX)),)
test: $(SIM_READY)
endif

# All that shared GPUs have to show on a real card. Every step runs, and the target fails if any did.
SHARED_PYTEST := $(VENV)/bin/python -m pytest -ra --ranks-require
SHARED_STEPS := shared-own shared-cuda shared-twins shared-conform shared-torch shared-speed

.PHONY: shared-gpus $(SHARED_STEPS)

shared-gpus: $(READY) ## try shared GPUs on an NVIDIA card (needs a CUDA build of torch)
	$(VENV)/bin/python -m everyrank exec --check off --shared-gpus 4 -- true
	$(MAKE) --keep-going --jobs 1 $(SHARED_STEPS)

shared-own:
	$(SHARED_PYTEST) tests/virtual_gpu/shared/test_on_a_card.py
shared-cuda:
	$(SHARED_PYTEST) tests/rank/platform/test_cuda.py -k 'not EveryGpu'
	$(SHARED_PYTEST) tests/rank/platform/test_cuda.py -k EveryGpu --ranks-shared-gpus 4
shared-twins:
	$(SHARED_PYTEST) tests/virtual_gpu/test_twins.py -k 'real-' --ranks-shared-gpus 4
shared-conform:
	mkdir -p build
	$(VENV)/bin/python -m everyrank conform --backend nccl --shared-gpus 4 --ranks 2,4 --markdown build/nccl.md
shared-torch:
	BACKEND=nccl $(SHARED_PYTEST) benchmarks/foreign/wheel_distributed.py --import-mode=prepend --ranks-shared-gpus 2 \
		--ranks-fast-spawn -k 'cuda or nccl or ddp_join or SyncBatchNorm'
shared-speed:
	$(VENV)/bin/python benchmarks/shared_gpus.py
