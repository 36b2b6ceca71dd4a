"""Chooses K, the most tokens that a draft may look ahead, and when to learn a drafter, from what pods measure."""
