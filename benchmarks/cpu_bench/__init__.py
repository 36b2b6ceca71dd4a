"""SmolLM2-1.7B on the CPU, through HTTP: beside peers that serve the same model, and beside itself at K = 0."""
