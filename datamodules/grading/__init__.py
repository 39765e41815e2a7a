"""From responses to scores.

Workers import `worker`, `calling`, `results`, `loop`, `forms` and the built-in rewards, so none of those may
import torch.
"""
