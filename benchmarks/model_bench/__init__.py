"""How fast each model family and weight format reads its weights on a CPU, and how much memory they take."""
