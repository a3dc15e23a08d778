"""The back end that runs GGUF files on llama.cpp, under llmbus's own scheduler and sampler."""
