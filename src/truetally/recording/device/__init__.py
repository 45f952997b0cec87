"""Recording on accelerators. Nothing here waits for a device, except `transfer.read_back`."""
