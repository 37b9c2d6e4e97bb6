"""`make demo`: pre-shard the sample data, and read each shard from a Ray worker."""

import subprocess
import sys
import tempfile
from pathlib import Path

import ray

import rlfeed
from rlfeed.testing import local_ray

CONFIG = Path(__file__).parents[1] / "configs/local_json.yaml"


@ray.remote
def read(shard, index):
    context = rlfeed.IOContext(config={"train_batch_size": 1200, "num_env_runners": 2}, worker_index=index)
    batch = rlfeed.DatasetReader(shard, context).next()
    return f"Worker {index} read {batch.count} steps of episodes {sorted(set(batch['eps_id'].tolist()))}."


with tempfile.TemporaryDirectory() as store, local_ray():
    subprocess.run([sys.executable, "-m", "rlfeed", "shard", CONFIG, "--out", store, "--shards", "2"], check=True)
    dataset, shards = rlfeed.get_dataset_and_shards({"input": "dataset", "input_config": {"paths": store}}, 2)
    print(f"\nThe Ray dataset has {dataset.count()} rows.")
    print("\n".join(ray.get([read.remote(shards[index], index) for index in (1, 2)])))
