"""`torch.compile` on npu. Inductor prepares and caches each graph, and Cairn's compiler runs it."""
