"""What vLLM does only on a GPU, run on a CPU: its real code, with the device's part played by stand-ins."""
