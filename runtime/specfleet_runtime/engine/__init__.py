"""The engine process: which requests run in each step, and in which pages. It holds no tensors."""
