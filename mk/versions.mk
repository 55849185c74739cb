# Our tests on the ends of the range that pyproject.toml declares. conda-forge has small CPU builds of torch.

CONDA ?= micromamba
oldest_CONDA := python=3.10 'pytorch=2.6.0=cpu_generic*' pybind11=2.13
# Every other dependency, at the minimum that it is declared with.
oldest_PIP := $(shell sed -n '/^dependencies/,/^]/{/"torch/d;s/^ *"\([a-z0-9_-]*\)>=\([0-9.]*\).*/\1==\2/p}' pyproject.toml)
newest_CONDA := python=3.13 'pytorch=2.14.1=cpu_*'
newest_PIP := pytest
# conda-forge has no later torch for the newest Python.
python314_CONDA := python=3.14 'pytorch=2.10.0=cpu_generic*'
python314_PIP := pytest
PLUGINS := expecttest hypothesis pytest-asyncio pytest-cov pytest-randomly pytest-rerunfailures pytest-timeout pytest-xdist

.PHONY: test-oldest test-newest test-python314

test-oldest test-newest test-python314: test-%: .envs/%/.versions-ready
	@# conda-forge's inductor finds its headers through this variable.
	CONDA_PREFIX=$(CURDIR)/.envs/$* .envs/$*/bin/python -m pytest -n 2 --dist loadfile $(TESTS)

.envs/%/.versions-ready: pyproject.toml
	test -x $(@D)/bin/python || $(CONDA) create --yes --quiet --prefix $(CURDIR)/$(@D) \
		--override-channels --channel conda-forge $($*_CONDA) numpy pip
	$(@D)/bin/python -m pip install --quiet $($*_PIP) $(PLUGINS) check-jsonschema markdown-it-py safetensors --editable .
	touch $@
