"""What is the same in every library. model.py is copied as it is, and imports nothing of ours."""
