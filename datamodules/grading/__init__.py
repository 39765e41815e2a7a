"""From responses to scores.

Workers import `worker`, `calling`, `answers`, `maths` and `rewards`. Those must leave out `omni.modules`, which
brings torch and Lightning.
"""
