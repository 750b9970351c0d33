"""The trial at start-up: before any weight is read, each operator runs once against its torch definition.

`plan` says which operators a deployment needs and at what sizes, and `cases` makes their inputs. `run` tries
them in a process of its own and keeps the results. `ranks` gives every rank the same ones.
"""
