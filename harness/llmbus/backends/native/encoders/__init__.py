"""BERT and its relatives on our own kernels. `native/pooling.py` loads them."""
