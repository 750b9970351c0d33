"""Deployments as data.

`loading` reads a preset into `schema`'s types, and `sizes` checks it against the model. From there
`commands` gives what each node runs, `fit` what each NPU holds, and `rehearsal` a small run on the CPU.
"""
