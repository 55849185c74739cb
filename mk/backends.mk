# gloo over TLS, MPI and UCC. Each needs an environment of its own, so none is part of `make test`.
# Each runs its file in tests/backends/ and then `everyrank conform`, whose tables go to build/conform/.
# The TLS and MPI targets end with an error, since the suite finds the faults that docs/conformance.md lists.
#
#   conform-tls  needs openssl and libssl.so (Debian's libssl-dev). BASE_PYTHON makes its environment.
#   conform-mpi  needs root, debootstrap, unshare and 1.5 GB. DEBIAN_MIRROR says where Debian comes from.
#   conform-ucc  needs a C++ compiler, and micromamba (or CONDA) unless UCC_HOME names an installed UCC.
#
# CONFORM_ARGS adds options. The manual's totals for MPI are with "--timeout 12".

ENVS := $(CURDIR)/.envs
BASE_PYTHON ?= python3
CONDA ?= micromamba
UCC_HOME ?= $(ENVS)/libucc
CONFORM_ARGS ?=

TLS_PYTHON := $(ENVS)/tls/bin/python
MPI_PYTHON := scripts/debian-root run $(ENVS)/mpi python
UCC_PYTHON := $(ENVS)/ucc/bin/python

# $(call conform,PYTHON,BACKEND). With --ranks-require, an environment that lacks its backend fails.
define conform
	mkdir -p build/conform
	$(1) -m pytest tests/backends/test_$(subst gloo-,,$(2)).py --ranks-require
	$(1) -m everyrank conform --backend $(2) \
		--json build/conform/$(2).json --markdown build/conform/$(2).md $(CONFORM_ARGS)
endef

.PHONY: conform-tls conform-mpi conform-ucc

conform-tls: $(ENVS)/tls/.ready ## test gloo over TLS, on torch 2.6 (5 GB)
	$(call conform,$(TLS_PYTHON),gloo-tls)

conform-mpi: $(ENVS)/mpi/.ready ## test torch's MPI backend, in a Debian 13 root (needs root)
	$(call conform,$(MPI_PYTHON),mpi)

conform-ucc: $(ENVS)/ucc/.ready ## test UCC, through examples/ucc_backend unless torch has it built in
	$(call conform,$(UCC_PYTHON),ucc)

# The oldest torch and pytest that we support. This build of torch has gloo's TLS transport.
$(ENVS)/tls/.ready: pyproject.toml
	test -x $(@D)/bin/pip || $(BASE_PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --no-compile torch==2.6.0 'pytest==8.0.*' numpy --editable .
	touch $@

# Debian 13 builds torch with the MPI backend.
$(ENVS)/mpi/.created:
	scripts/debian-root create $(@D) python3-torch python3-venv openmpi-bin
	touch $@

$(ENVS)/mpi/.ready: $(ENVS)/mpi/.created pyproject.toml
	scripts/debian-root run $(@D) /usr/bin/python3 -m venv --system-site-packages /opt/venv
	$(MPI_PYTHON) -m pip install --quiet --editable .
	touch $@

$(ENVS)/libucc/include/ucc/api/ucc.h:
	$(CONDA) create --yes --quiet --prefix $(ENVS)/libucc --override-channels --channel conda-forge ucc=1.8.0

# This environment sees the development one's packages, so the example is built against that torch.
UCC_SOURCES := $(wildcard $(addprefix examples/ucc_backend/,setup.py pyproject.toml csrc/* src/*/*.py))
$(ENVS)/ucc/.ready: $(UCC_HOME)/include/ucc/api/ucc.h $(UCC_SOURCES) | $(READY)
	$(VENV)/bin/python -m venv --without-pip $(@D)
	$(VENV)/bin/python -c 'import site; print(f"import site; site.addsitedir({site.getsitepackages()[0]!r})")' \
		> "$$($(UCC_PYTHON) -c 'import site; print(site.getsitepackages()[0])')/development.pth"
	UCC_HOME=$(UCC_HOME) $(UCC_PYTHON) -m pip install --quiet --no-build-isolation --no-deps examples/ucc_backend
	touch $@
