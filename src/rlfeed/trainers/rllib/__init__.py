"""Feeds RLlib's offline algorithms, on either API stack: `config = with_data(config, source)`."""

from rlfeed.errors import require

require("ray.rllib", "rllib")

from rlfeed.trainers.rllib.old_stack import FeedReader
from rlfeed.trainers.rllib.setup import with_data

__all__ = ["FeedReader", "with_data"]
