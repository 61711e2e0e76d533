"""The one checked splice that every change to a graph goes through."""
