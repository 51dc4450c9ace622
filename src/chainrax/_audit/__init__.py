"""The audit: record a program's derivatives, and check them when it has ended.

`recording` sees the calls, `alone` checks each rule by itself, `whole` checks each
gradient with every operation in its place, and `combine` weighs the two. No
`__init__.py` here imports anything, so that `import_hook` can run before JAX is loaded.
"""
