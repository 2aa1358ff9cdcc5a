"""Kernels for dense rows, which are processed in tiles of 16.

`dense_trainer` and `dense_prediction` are the entry points. `tiles` defines the tile
format and its approximate scores, and `scan` is the core loop of training.
"""
