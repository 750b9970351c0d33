"""Checkpoint formats: which tensors a K3 checkpoint holds, and how to read them.

`checkpoint inspect` and `recipe fit` run where torch is not installed. So whatever describes a checkpoint
names its dtypes as text, and a scheme imports torch only when it is given values.
"""
