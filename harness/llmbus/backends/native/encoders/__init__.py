"""BERT and its relatives on our own kernels."""
