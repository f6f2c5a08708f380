_target_: torch.nn.ReLU
