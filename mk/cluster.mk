.PHONY: test-cluster bench-cluster

test-cluster: $(READY) ## run real torchrun on two nodes: network namespaces as root, else loopback
	$(VENV)/bin/python -m pytest tests/launch/launchers/cluster

bench-cluster: $(READY) ## time a further test on two nodes against one machine
	$(VENV)/bin/python benchmarks/cluster.py
