"""Products with integer weights in other libraries' layouts: torchao's and torch_npu's."""
