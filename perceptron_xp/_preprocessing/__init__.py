"""Conversion of user input to the feature matrix that a linear model takes.

`table` wraps the input, `schema_inference` derives a `TableSchema` from the training
table, and `encoding` applies that schema to any table. `hidden_layer` is an optional
nonlinear transform of the encoded features.
"""
