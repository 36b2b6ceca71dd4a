"""The engine's process, the other ranks and the other stages, as the server starts and watches them."""
