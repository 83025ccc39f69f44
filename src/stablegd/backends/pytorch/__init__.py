"""Any PyTorch module as a model. Only `entry` can be imported without PyTorch."""
