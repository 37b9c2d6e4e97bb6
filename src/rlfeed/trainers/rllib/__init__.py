"""Feeds RLlib's offline algorithms, on either API stack: `config = with_data(config, source)`."""

from rlfeed.errors import require

require("ray.rllib", "rllib")

from rlfeed.trainers.rllib.old_stack import FeedReader  # noqa: E402
from rlfeed.trainers.rllib.setup import with_data  # noqa: E402

__all__ = ["FeedReader", "with_data"]
