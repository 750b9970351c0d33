"""A deployment's processes as containers.

`container` adds to each process what it waits for and how it is checked, `startup` writes its command, and
`host` lists what it needs from its node. `compose` and `kubernetes` put these into their formats.
"""
