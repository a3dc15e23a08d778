"""The back end for models that turn a text into a vector: embedders, rerankers and classifiers."""
