# An archive is read in place, and nothing is unpacked.
paths: ../tests/data/cartpole.zip
