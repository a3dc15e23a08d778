"""Models that make one vector of a text: embedders, cross-encoders and classifiers."""
