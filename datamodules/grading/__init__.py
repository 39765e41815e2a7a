"""From responses to scores.

Workers import `worker`, `calling`, `results`, `loop` and the built-in rewards, so none of those may import torch.
"""
