"""Mixed clients for half an hour, while every part of the system is killed in turn."""
