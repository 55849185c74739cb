# Libraries that the virtual GPUs serve. Others change their ways when they find Triton, so these get a folder of
# their own, which only tests/virtual_gpu/test_stacks.py puts on the path. Its tests skip until they are installed.

STACKS := triton==3.9.0 liger_kernel==0.8.7
STACKS_READY := $(VENV)/stacks/.ready

.PHONY: stacks

stacks: $(STACKS_READY) ## install Triton and Liger for the tests of virtual GPUs (1 GB, Linux only)

$(STACKS_READY): mk/stacks.mk | $(READY)
	rm -rf $(@D)
	$(VENV)/bin/python -m pip install --quiet --no-deps --target $(@D) $(STACKS)
	touch $@

ifeq ($(shell uname),Linux)
test: $(STACKS_READY)
endif
