"""fxfusion inside torch.compile: as a backend, and as a pass of Inductor's."""
