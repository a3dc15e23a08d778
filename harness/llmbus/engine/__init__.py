"""The model thread, the scheduler and the page table: integers only, no tensors and no text."""
