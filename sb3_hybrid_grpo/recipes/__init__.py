"""From what a collector recorded, and the critic, to a ``Batch``. Each estimator has a file."""
