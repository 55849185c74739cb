# Libraries that the virtual GPUs serve. Others change their ways when they find Triton, so these get a folder of
# their own, which only tests/virtual_gpu/test_stacks.py puts on the path. Its tests skip until they are installed.

STACKS := triton==3.9.0 liger_kernel==0.8.7 deepspeed==0.20.4 flash_attn==2.8.3.post2 nvidia-ml-py
STACKS_NEED := einops hjson msgpack py-cpuinfo pydantic
STACKS_READY := $(VENV)/stacks/.ready

.PHONY: stacks

stacks: $(STACKS_READY) ## install Triton, DeepSpeed and others for the tests of virtual GPUs (1 GB, Linux only)

$(STACKS_READY): mk/stacks.mk | $(READY)
	rm -rf $(@D)
	$(VENV)/bin/python -m pip install --quiet --target $(@D) $(STACKS_NEED)
	@# With these variables flash_attn neither compiles its kernels nor downloads them.
	FLASH_ATTENTION_FORCE_BUILD=TRUE FLASH_ATTENTION_SKIP_CUDA_BUILD=TRUE PYTHONPATH=$(abspath $(@D)) \
		$(VENV)/bin/python -m pip install --quiet --no-deps --no-build-isolation --target $(@D) $(STACKS)
	touch $@

ifeq ($(shell uname),Linux)
test: $(STACKS_READY)
endif
