"""GGUF files on llama.cpp, under our own scheduler and sampler."""
