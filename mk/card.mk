.PHONY: card-memory

CARD_RECORDS := tests/virtual_gpu/records
CARD_SET_UPS = $(shell head -n 8 $(CARD_RECORDS)/h200/memory.jsonl | cut -d '"' -f 4)

card-memory: $(READY) ## print an H200's peak memory for the models that a CPU can train, and then a virtual one's
	head -n 8 $(CARD_RECORDS)/h200/memory.jsonl
	$(VENV)/bin/python -m everyrank exec --virtual-gpus 1 --virtual-gpu-model h200 -- \
		$(VENV)/bin/python $(CARD_RECORDS)/memory.py $(CARD_SET_UPS)
