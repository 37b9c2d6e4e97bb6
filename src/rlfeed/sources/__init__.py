"""Paths, globs, folders, archives and URLs -> files that can be opened."""
