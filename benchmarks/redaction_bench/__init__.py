"""What redaction finds, what it alters needlessly, and how long it takes."""
