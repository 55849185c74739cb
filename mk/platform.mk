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
