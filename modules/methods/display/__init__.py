def adopt(trainer):
    pass
