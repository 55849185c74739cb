"""How ranks' processes start: from a fork server, afresh, under `mpirun`, or on other nodes."""
