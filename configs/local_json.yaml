# RLlib SampleBatch lines. A relative path starts from this file's folder.
input: dataset
input_config:
  format: json
  paths: ../tests/data/pendulum.json
