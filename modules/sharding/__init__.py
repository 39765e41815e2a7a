"""One model spread over all ranks, with FSDP2 or ZeRO."""
