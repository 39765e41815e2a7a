import torch


def build(settings, trained):
    return torch.optim.AdamW(trained.values(), fused=True)


def apply_settings(optimizer, settings, rate):
    for group in optimizer.param_groups:
        group.update(lr=rate, betas=settings.betas, eps=settings.eps, weight_decay=settings.weight_decay)


def check_servable(settings, trainer):
    pass


def note(settings):
    return {}


def check_same(checkpoint, settings):
    pass
