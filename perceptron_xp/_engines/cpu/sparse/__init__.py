"""Kernels for CSR rows, which are processed one at a time.

Rows share few features, so tiles would not help. Instead a vector holds one feature's
weights for 16 classes. A call loads only the features that occur into a `WeightTable`,
and training exports those that it changed. `sparse_trainer` and `sparse_prediction` are
the entry points.
"""
