"""`opgraft doctor`: runs operators on each back end, and compares them with a reference.

`_supervisor` starts a `_worker` process for each of the `_backends`. The worker runs `_checks` on
the inputs in `_examples`. Only a worker for a PyTorch back end imports torch.
"""
