"""Order, kinds of sample, gather kernels and the resumable feed.

Every read goes the same way: positions -> (episode, t) -> rows -> gather.
"""
