"""`Trainer` on our mesh. The private names of `Trainer` and of accelerate stay in this package.

Both already divide the data, count the tokens and scale the loss for torch's own context parallelism. So we take only
their steps that shard the model and a batch. Each function that does so gets the one that it replaces as `stock`.
"""
