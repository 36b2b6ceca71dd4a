"""A PEFT LoRA adapter, which is merged into a model's tensors as they are read."""
