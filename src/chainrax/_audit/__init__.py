"""The audit: record the calls of every hand-written rule, then check each alone.

`recorder` sees the calls, `tap` brings their inputs out of compiled code, `sampling`
keeps a few, `screen` ranks them, and `verdict` checks the best. This file imports
nothing, so that `import_hook` can be used before JAX is loaded.
"""
