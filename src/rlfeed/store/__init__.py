"""Manifest, segments, index and cache: the only code that knows the stored layout (docs/store.md)."""
