_target_: torch.nn.Mish
