"""LoRA adapters. They share the model's weights, and each row of a pass may use a different one."""
