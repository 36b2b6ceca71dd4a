"""The main job from end to end, shown to a person or checked by a test."""
