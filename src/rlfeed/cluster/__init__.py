"""A store as a Ray dataset, a Ray dataset as tables, and ingest as Ray tasks."""
