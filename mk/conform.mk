.PHONY: conform-gloo

# gloo has faults, so the command's own status is 1. tests/tools/conform/test_gloo.py holds it to the known ones.
conform-gloo: $(READY) ## print gloo's conformance tables, and write them to build/conform
	mkdir -p build/conform
	rm -f build/conform/gloo.json build/conform/gloo.md
	$(VENV)/bin/python -m everyrank conform --backend gloo \
		--json build/conform/gloo.json --markdown build/conform/gloo.md || test -s build/conform/gloo.md
