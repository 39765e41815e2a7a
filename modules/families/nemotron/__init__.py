"""NVIDIA's Nemotron models: Omni, Nano VL, the text-only hybrids and Llama-Nemotron."""
