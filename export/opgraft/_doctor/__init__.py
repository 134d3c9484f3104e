"""`opgraft doctor`: runs operators on each back end, and compares them with a reference.

`_supervisor` starts a `_worker` process for each of the `_backends`. The worker runs `_checks` on
each operator's example. A worker imports torch only for a PyTorch back end, or for an extension.
"""
