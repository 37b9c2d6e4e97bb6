"""Fragments -> runs -> whole episodes -> a committed store. The same tasks run locally or on Ray."""
