"""Times every feature through each interface that offers it, for one table."""
