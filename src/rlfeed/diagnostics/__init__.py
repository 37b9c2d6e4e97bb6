"""Seeing the data and the pipeline: inspect, check and profile."""
