# A table with its own column names. `timeout` is a usual name, so it needs no entry.
paths: ../tests/data/cartpole.parquet
columns:
  obs: "state_*"
  actions: push
  rewards: gain
  terminateds: ~alive
  eps_id: run
  t: tick
