"""`specfleet train`: distils draft heads from a model's own completions.

`pipeline` runs the stages. The `teacher` generates completions with the engine, while a `recorder` copies out hidden
states and top tokens, and the `corpus` keeps them on disk. The `trainer` fits one of the `students`, which is exported
as a `recurrent`, `medusa` or `eagle3` module, and `evaluation` measures that on held-out prompts.
"""
