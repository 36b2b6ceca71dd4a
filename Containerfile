# The operator and runtime images.
