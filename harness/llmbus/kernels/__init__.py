"""The few tensor operations of the hot path: specified in torch, and written in C for the CPU."""
