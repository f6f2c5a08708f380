_target_: torch.nn.Hardswish
