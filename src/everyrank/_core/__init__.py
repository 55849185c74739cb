"""What all parts share: plain values, the operating system, and others' private names."""
