"""The fused decoder, which reads a config and tensors itself."""
