"""A CUDA machine without the hardware: tensors have shapes, dtypes and devices, and ranks have collectives."""
